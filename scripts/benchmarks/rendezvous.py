"""Meeting and parting, beside torch's c10d handler, whose nodes are threads in two processes."""

import operator
import os
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

from benchmarks import scale
from benchmarks.jobs import free_port
from benchmarks.processes import TookTooLong, ask, started


def _host_handlers(numbers: range, nodes: int, port: int, parent: Connection) -> None:
    from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # as we start no store for workers here
    handlers = [
        registry.get_rendezvous_handler(
            RendezvousParameters(
                "c10d", f"127.0.0.1:{port}", "x", nodes, nodes, is_host=number == 0
            )
        )
        for number in numbers
    ]
    parent.send("ready")
    for step in ("next_rendezvous", "shutdown"):
        parent.recv()
        with ThreadPoolExecutor(len(handlers)) as pool:
            list(pool.map(operator.methodcaller(step), handlers))
        parent.send("done")
    parent.recv()


class AtLeast(float):
    """The time after which a measurement was given up."""


def meet_and_part(launcher: str, nodes: int) -> float:
    if launcher == "safelaunch":
        with scale.large_job(nodes, cohort=1) as job:
            return job.joined.seconds + job.finish().seconds
    port = free_port()
    with started(_host_handlers, [(range(n, nodes, 2), nodes, port) for n in (0, 1)]) as children:
        began = time.monotonic()
        try:
            ask(children)
            ask(children)
        except TookTooLong:
            return AtLeast(time.monotonic() - began)
        return time.monotonic() - began
