import contextlib
import os
import socket

from safelaunch_agent.probes import tcp_traffic


def test_the_kernel_leaves_out_the_sockets_of_served_ports_and_no_others(monkeypatch):
    with contextlib.ExitStack() as stack:
        keep = stack.enter_context
        servers = [keep(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        clients = [keep(socket.create_connection(each.getsockname())) for each in servers]
        accepted = [keep(each.accept()[0]) for each in servers]
        served = {each.getsockname()[1] for each in servers[:2]}
        monkeypatch.setattr(tcp_traffic, "served_ports", served)
        seen = tcp_traffic.bytes_by_inode()
        shown = [os.fstat(each.fileno()).st_ino in seen for each in (*clients, *accepted)]
    assert shown == [True, True, True, False, False, True]
