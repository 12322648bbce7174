"""Looks past a rank's main thread, for the thread or child that it really waits for."""

import re

from safelaunch_agent.diagnosis.hangs.job_snapshot import JobSnapshot
from safelaunch_agent.diagnosis.hangs.shared_waits import family
from safelaunch_agent.diagnosis.known_errors import cure_by_words
from safelaunch_agent.model import places
from safelaunch_agent.model.stacks import (
    LOADERS_WORKER,
    Frame,
    Loss,
    ThreadStack,
    is_installed,
)
from safelaunch_agent.model.waits import Wait

# Where a thread waits for another thread or a child, and where those wait for their next task.
_HANDOVER = re.compile(
    r"/python3\.\d+t?/(threading\.py|queue\.py|selectors\.py|multiprocessing/|concurrent/)"
    r"|/torch/(multiprocessing/|utils/data/(dataloader|_utils/worker)\.py)"
)
_LOCK = re.compile(r"lock|acquire|^with \w[\w.]*:", re.IGNORECASE)
OWN_GROUP = "give that thread a group of its own (new_group), or call its collectives in turn"


def find_awaited(rank: int, job: JobSnapshot) -> list[ThreadStack]:
    """The likeliest first. A main thread that polls may wait for anything, but not for the dead."""
    main, others = job.main_thread(rank).frames, job.other_threads(rank)
    dead = [each for each in reversed(others) if each.died_of]
    # An error that has not kept another rank from its collective is not what holds this one.
    dead = [each for each in dead if each.loss is Loss.THREAD or each.died_of not in job.outlived]
    if not waits_inside(rank, job):
        return dead
    living = [each for each in others if not each.died_of]
    children = [each for each in living if each.in_child and not _awaits_task(each)]
    if any("/torch/utils/data/" in frame.file for frame in main):
        return [each for each in children if each.name == LOADERS_WORKER] + dead
    threads = [each for each in living if not each.in_child and runs_users_code(each)]
    return dead + children + threads


def waits_inside(rank: int, job: JobSnapshot) -> bool:
    """Whether its main thread waits for another, for a child or for a lock."""
    return any(_HANDOVER.search(frame.file) for frame in job.main_thread(rank).frames[-1:])


def _awaits_task(child: ThreadStack) -> bool:
    return all(_HANDOVER.search(frame.file) for frame in child.frames)


def runs_users_code(thread: ThreadStack) -> bool:
    return any(
        frame.file.endswith(".py") and not is_installed(frame.file) for frame in thread.frames
    )


def find_caller(rank: int, wait: Wait, job: JobSnapshot) -> ThreadStack | None:
    """The thread that has called this collective, if that is not the main one."""
    for thread in job.other_threads(rank):  # on NCCL the call has long returned
        if thread.name == wait.thread and not thread.in_child and runs_users_code(thread):
            return thread
    wanted = family(wait.operation)

    def has_called(thread: ThreadStack) -> bool:
        return any(wanted in family(frame.function) for frame in _c10d_frames(thread))

    if has_called(job.main_thread(rank)):
        return None
    return next(filter(has_called, find_communicating(rank, job)), None)


def find_communicating(rank: int, job: JobSnapshot) -> list[ThreadStack]:
    others = job.other_threads(rank)
    return [each for each in others if _c10d_frames(each) and not (each.in_child or each.died_of)]


def _c10d_frames(thread: ThreadStack) -> list[Frame]:
    return [frame for frame in thread.frames if frame.file.endswith("/distributed_c10d.py")]


def name_of(thread: ThreadStack) -> str:
    return f"its {thread.name}" if thread.in_child else f"its thread {thread.name}"


def place_of(thread: ThreadStack) -> str:
    return f" at {place}" if (place := places.place_of(thread.frames)) else ""


def describe_thread(thread: ThreadStack) -> str:
    own_place = place_of(thread) if runs_users_code(thread) else ""
    if thread.loss is Loss.TASK:
        return f"it has printed an error{own_place} and gone on: {thread.died_of}"
    if thread.loss is Loss.FUTURE:
        return f"nobody has read the error of its future{own_place}: {thread.died_of}"
    if thread.died_of:
        return f"{name_of(thread)} has died{place_of(thread)} of {thread.died_of}"
    return f"{name_of(thread)} stands{place_of(thread)}"


def advice_for(thread: ThreadStack) -> str:
    if thread.died_of.startswith("SIG"):
        return "suspect the native code that its last line calls; `ulimit -c` keeps a core"
    if cure := cure_by_words(thread.died_of):
        return cure
    if thread.loss is Loss.FUTURE:
        return "if the rank waits for that task, fix its error, and call result() on the future"
    if thread.loss is Loss.TASK and any("/queues.py" in each.file for each in thread.frames[:1]):
        return "fix that error: the queue has dropped the item, for which the rank may wait"
    if thread.died_of:
        return "fix that error, and pass such errors on to the thread that waits"
    if thread.in_child and any(_LOCK.search(each.source) for each in thread.frames[-1:]):
        return "start the workers by spawn, since a lock that is held at a fork is never freed"
    return "see what the last of these lines waits for: a file, a lock or a server"
