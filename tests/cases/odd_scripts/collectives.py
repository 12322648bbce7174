"""Healthy scripts that do odd things with their process group."""

import contextlib
import os
import signal
import sys
import threading
import time
from datetime import timedelta

from common import init, own_file, rank, run, say, size

PAUSE = 9  # a deadlock is ended sooner
OPTIONAL = timedelta(seconds=PAUSE)


def _with_a_collective_in_flight(wait_for_last, come_late):
    """Rank 0 waits for the last rank, and not for its all_reduce with rank 1."""
    torch, dist = init()
    pair, side = dist.new_group([0, 1]), dist.new_group([0, 1])
    if rank == 0:
        pending = dist.all_reduce(torch.ones(1), group=pair, async_op=True)
        wait_for_last(dist)
        dist.barrier(side)
        pending.wait()
    elif rank == 1:
        dist.barrier(side)
        dist.all_reduce(torch.ones(1), group=pair)
    elif rank == size - 1:
        time.sleep(PAUSE)
        come_late(dist)
    dist.barrier()


def receives_beside_a_pending_collective():
    _with_a_collective_in_flight(
        lambda dist: dist.recv_object_list([None], src=size - 1),
        lambda dist: dist.send_object_list(["batch"], dst=0),
    )


def asks_the_store_beside_a_pending_collective():
    def store(dist):
        return dist.distributed_c10d._get_default_store()

    _with_a_collective_in_flight(
        lambda dist: store(dist).wait(["key"]), lambda dist: store(dist).set("key", "")
    )


def catches_a_timeout():
    torch, dist = init()
    optional = dist.new_group(timeout=OPTIONAL)
    if rank == 0:
        try:
            dist.all_reduce(torch.ones(1), group=optional)
        except RuntimeError:
            say("carrying on")
    dist.barrier()


def swallows_a_timeout_in_its_own_context():
    @contextlib.contextmanager
    def best_effort():
        with contextlib.suppress(Exception):
            yield

    def gather():
        dist.all_reduce(torch.ones(1), group=optional)

    torch, dist = init()
    optional = dist.new_group(timeout=OPTIONAL)
    if rank == 0:
        with best_effort():
            gather()
    dist.barrier()


def lets_a_thread_end_a_deadlock():
    def give_up():
        own_file("given-up").touch()
        while len(os.listdir("out")) < size:
            time.sleep(0.01)
        os._exit(0)

    torch, dist = init()
    groups = [dist.new_group(), dist.new_group()]
    threading.Timer(PAUSE, give_up).start()
    sys.excepthook = lambda *_: threading.Event().wait()  # a peer's thread may be the first
    dist.all_reduce(torch.ones(1), group=groups[rank > 0])


def leaves_an_alarm_set():
    _, dist = init()
    dist.barrier()
    if rank == 0:
        signal.alarm(PAUSE - 1)
    else:
        time.sleep(PAUSE)


def misuses_destroy():
    _, dist = init()
    for arguments, keywords in [((None, 1), {}), ((), {"grope": None})]:
        try:
            dist.destroy_process_group(*arguments, **keywords)
        except TypeError as error:
            say(error)
    dist.barrier()
    dist.destroy_process_group(group=None)


def closes_descriptors_before_init():
    os.closerange(3, 65536)
    _, dist = init()
    dist.barrier()
    dist.destroy_process_group()


def drops_privileges():
    torch, dist = init()
    if os.getuid() == 0:
        os.setuid(65534)
    dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()


def loads_with_workers():
    torch, dist = init()
    for method in ("fork", "spawn"):
        loader = torch.utils.data.DataLoader(
            range(4), 2, num_workers=1, multiprocessing_context=method
        )
        say([batch.tolist() for batch in loader])
    dist.barrier()
    dist.destroy_process_group()


def profiles_a_collective():
    torch, dist = init()
    with torch.autograd.profiler.profile() as profile:
        dist.all_reduce(torch.ones(1))
    say(any("all_reduce" in each.name for each in profile.function_events))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    run(globals())
