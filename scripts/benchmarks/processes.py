"""Child processes that each play many nodes, and answer the benchmark's commands."""

import contextlib
import multiprocessing
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait

GIVE_UP_AFTER = 180


class TookTooLong(Exception):
    pass


@contextlib.contextmanager
def started(target: Callable, arguments: Iterable[tuple]) -> Iterator[list[Connection]]:
    """Each gets its end of a pipe as the last argument, and says there when it is ready."""
    children, processes = [], []
    try:
        for own in arguments:
            ours, theirs = multiprocessing.Pipe()
            processes.append(multiprocessing.Process(target=target, args=(*own, theirs)))
            processes[-1].start()
            theirs.close()
            children.append(ours)
        for child in children:
            child.recv()
        yield children
    finally:
        for process in processes:
            process.kill()
            process.join()


def ask(children: list[Connection], *command: object) -> list:
    deadline = time.monotonic() + GIVE_UP_AFTER
    for child in children:
        child.send(command)
    answers: dict[Connection, object] = {}
    while silent := [child for child in children if child not in answers]:
        if not (ready := wait(silent, deadline - time.monotonic())):
            raise TookTooLong
        answers |= {child: child.recv() for child in ready}
    return list(answers.values())
