"""Every kind of ending, brought about on the pure state machines, for a job of any size."""

import math
import signal

from msgspec.structs import replace

from safelaunch_agent.diagnosis.failures.native_errors import find_fatal_error
from safelaunch_agent.diagnosis.failures.printed_errors import find_last_error
from safelaunch_agent.diagnosis.hangs.watch import HangWatch
from safelaunch_agent.model import events, gpu_faults
from safelaunch_agent.model.incidents import Cause, Incident, Verdict
from safelaunch_agent.model.instructions import TakeStacks
from safelaunch_agent.model.job_spec import Check
from safelaunch_agent.model.messages import LeftFile
from safelaunch_agent.model.pace import Pace
from safelaunch_agent.model.rank_messages import (
    Beat,
    Initialising,
    Returned,
    ScriptError,
    Section,
    UnusualInit,
)
from safelaunch_agent.model.rank_snapshot import Activity
from safelaunch_agent.model.stacks import LOADERS_WORKER, Crash, Frame, Loss, ThreadStack
from safelaunch_agent.model.timeouts import Timeouts
from safelaunch_agent.model.waits import Wait, WaitKind, to_spans
from simulated_job import SimulatedJob
from snapshots import call, nodes_of, rank, recv

LIBRARY = "/usr/lib/python3.11"
LOAD = (Frame("train.py", 31, "main", "batch = load(step)"),)
REDUCE = (Frame("train.py", 34, "main", "dist.all_reduce(loss)"),)
INIT = (Frame("train.py", 20, "main", "dist.init_process_group(**options)"),)
READ = (Frame("data.py", 8, "read", "return shard.read()"),)
SAVE = (Frame("save.py", 5, "plan", "dist.all_gather_object(plans, plan)"),)
IN_QUEUE = (*LOAD, Frame(f"{LIBRARY}/queue.py", 171, "get"))
GATHER = Frame(f"{LIBRARY}/site-packages/torch/distributed/distributed_c10d.py", 1, "all_gather")
LOST_PEER = ScriptError("RuntimeError: Connection closed by peer", Cause.LOST_PEER, REDUCE)
PRINTED = 'Traceback (most recent call last):\n  File "data.py", line 8, in read\nKeyError: 7\n'


def main(frames, **fields):
    return ThreadStack("MainThread", frames, **fields)


def worker(**fields):
    return ThreadStack(LOADERS_WORKER, READ, in_child=True, **fields)


# Failures: each does something to the job, or to node1, which has rank 1.


def raises(text, code=1, **more):
    def strike(job, node):
        fault = gpu_faults.in_exception(text, LOAD + READ)
        name = text.partition(":")[0] if ":" in text else ""
        error = ScriptError(text, frames=LOAD + READ, gpu_fault=fault, exception=name, **more)
        node.say(Returned(code, error))
        node.exit(code)

    return strike


def ends(returncode, **fields):
    def strike(job, node):
        node.alive.clear()
        node.handle(events.RankExited(0, returncode, **fields))

    return strike


def loses_its_worker(job, node):
    error = ScriptError("RuntimeError: DataLoader worker (pid 7) exited unexpectedly", frames=LOAD)
    node.say(Returned(1, error))
    ends(1, dead=(worker(died_of="SIGBUS"),))(job, node)


def loses_its_worker_in_a_handover(job, node):
    frames = (*LOAD, Frame(f"{LIBRARY}/multiprocessing/connection.py", 399, "_recv"))
    node.say(Returned(1, ScriptError("EOFError", frames=frames)))
    ends(1, dead=(worker(died_of="SIGSEGV"),))(job, node)


def leaves_a_segment(job, node):
    for each in job.nodes:
        each.sweeps_at_once = False
    node.exit(-signal.SIGKILL)
    for each in job.nodes:
        each.handle(events.Swept((), (LeftFile("cache", 5 << 30),) * (each is not job.nodes[0])))


def leaves_early(job, node):
    node.say(Initialising())
    node.exit(0)
    loses_a_peer(job, job.nodes[0])


def loses_a_peer(job, node):
    node.say(Returned(1, LOST_PEER))
    node.exit(1)


def falls_silent(job, node):
    node.connected = False


def is_stopped_by(number):
    def strike(job, node):
        for each in job.nodes:
            each.say(Beat(1, initialised=True))
        job.wait(20)
        job.nodes[0].handle(events.Signalled(number))
        for index, each in enumerate(job.nodes):
            assert each.was_told(TakeStacks)
            place = (replace(LOAD[0], line=30 + index),)
            each.handle(events.StacksTaken(0, (main(place),)))

    return strike


ASSERT = "what():  CUDA error: device-side assert triggered\n"
FAILURES = {
    "an exception": raises("ValueError: bad sample in shard 17"),
    "an exception that may pass": raises(
        "ConnectionResetError: [Errno 104] Connection reset", from_outside=True
    ),
    "a missing module": raises("ModuleNotFoundError: No module named 'einops'"),
    "a full GPU": raises("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB"),
    "a full AMD GPU": raises("torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2 GiB"),
    "a bad access to a peer's GPU": raises(
        "torch.AcceleratorError: CUDA error: "
        "Invalid access of peer GPU memory over nvlink or a hardware error"
    ),
    "a broken GPU": raises("RuntimeError: CUDA error: uncorrectable ECC error encountered"),
    "a failed check": raises("SystemExit: preflight: has torch 2.4; install the same everywhere"),
    "an exit code": ends(3),
    "a hook that exits": ends(1, fatal_error=find_last_error(PRINTED, 0, 1)),
    "a segfault": ends(-signal.SIGSEGV, crash=Crash(LOAD + READ, False)),
    "a kernel's assert": ends(-signal.SIGABRT, fatal_error=find_fatal_error(ASSERT, -6)),
    "out of memory": ends(-signal.SIGKILL, memory_kill="limit 64 GiB, peak 64 GiB"),
    "killed, with files in /dev/shm": leaves_a_segment,
    "a worker that dies in a handover": loses_its_worker_in_a_handover,
    "a stranger's TERM": ends(-signal.SIGTERM),
    "a warning without a handler": ends(-signal.SIGUSR1),
    "a loader's worker crashes": loses_its_worker,
    "a rank leaves early": leaves_early,
    "a connection breaks": loses_a_peer,
    "a rank is stopped": lambda job, node: node.handle(events.RankSeen(0, stopped=True)),
    "the store dies": lambda job, node: job.nodes[0].handle(
        events.StoreExited("was killed by SIGKILL")
    ),
    "a node falls silent": falls_silent,
    "the time limit": is_stopped_by(signal.SIGTERM),
    "Ctrl-C": is_stopped_by(signal.SIGINT),
}


def failures(size):
    for name, strike in FAILURES.items():
        check = Check.ONLY if name == "a failed check" else Check.NONE
        job = SimulatedJob(size, check=check, heartbeat=8, ends_stopped_ranks=True)
        strike(job, job.nodes[1])
        job.wait(20)
        yield name, job.nodes[0].verdict
        if strike is falls_silent:
            yield "the same, on that node", job.nodes[1].verdict
    job = SimulatedJob(size, present=size - 1, join=5)
    job.wait(6)
    yield "a node never comes", job.nodes[0].verdict


# Hangs: rank 1 and its threads, and all the other ranks and theirs.


def _hangs(size):
    world = range(size)

    def default(**fields):
        return replace(call(world, **fields), group_name="the default group")

    def late(*waits, **fields):
        return rank(*waits, **{"enqueued": {default().group: 4}} | fields)

    def init(number, world_size, address):
        given = UnusualInit(number, world_size, address, "node0:29500", address != "head:1", INIT)
        return replace(in_init, unusual_init=given)

    init_wait = Wait(WaitKind.INIT, "init_process_group", members=to_spans(world))
    in_init = rank(init_wait, initialised=False)
    waiting, starting = (rank(default()), [main(REDUCE)]), (in_init, [main(INIT)])
    dead = ThreadStack("prefetch", READ, died_of="KeyError: 7")
    future = ThreadStack("a future", READ, died_of="KeyError: 7", loss=Loss.FUTURE)
    in_new_group = Wait(WaitKind.UNKNOWN, "new_group")
    saver = ThreadStack("saver", (*SAVE, GATHER))
    overdue = Section("load", 20)
    for activity in (
        Activity.IDLE,
        Activity.WORKING,
        Activity.IN_KERNEL,
        Activity.FROZEN,
        Activity.ON_GPU,
        Activity.IN_DEBUGGER,
    ):
        yield f"a late rank is {activity.value}", (late(activity=activity), [main(LOAD)]), waiting
    yield from [
        ("a loader's worker stalls", (late(), [main(IN_QUEUE), worker()]), waiting),
        ("a thread has died", (late(), [main(IN_QUEUE), dead]), waiting),
        ("a rank has ended", (late(activity=Activity.ENDED, returned=True), []), waiting),
        ("a section is overdue", (late(section=overdue, overdue=overdue), [main(LOAD)]), waiting),
        ("another collective", (rank(default(operation="barrier")), [main(LOAD)]), waiting),
        ("another size", (rank(default(size=8, payload="Float[2]")), [main(REDUCE)]), waiting),
        (
            "a thread's collective",
            (rank(default(operation="all_gather")), [main(REDUCE), saver]),
            waiting,
        ),
        (
            "a collective in a finally block",
            (rank(default(operation="barrier")), [main(LOAD, handling="KeyError: 7")]),
            waiting,
        ),
        ("a future's error", (late(), [main(IN_QUEUE), future]), waiting),
        (
            "the same, on every rank",
            (late(), [main(IN_QUEUE), future]),
            (waiting[0], [main(REDUCE), future]),
        ),
        (
            "another list for new_group",
            (late(subgroups={"1": to_spans((1, 2))}), [main(LOAD)]),
            (late(in_new_group, subgroups={"1": to_spans((0, 1))}), [main(INIT)]),
        ),
        ("a cycle", (rank(recv(0), enqueued={default().group: 4}), [main(LOAD)]), waiting),
        ("all have arrived", waiting, waiting),
        ("all hang alike", (rank(), [main(LOAD)]), (rank(), [main(LOAD)])),
        ("all idle, one elsewhere", (rank(), [main(LOAD)]), (rank(), [main(READ)])),
        ("before the init", (rank(initialised=False, inits=0), [main(LOAD)]), starting),
        ("inside the init", starting, starting),
        ("a wrong world_size", (init(1, size + 1, "node0:29500"), [main(INIT)]), starting),
        ("a wrong rank", (init(0, size, "node0:29500"), [main(INIT)]), starting),
        ("a wrong address", (init(1, size, "head:1"), [main(INIT)]), starting),
    ]


def hangs(size):
    for name, odd, usual in _hangs(size):
        ranks, threads = zip(*(odd if n == 1 else usual for n in range(size)), strict=True)
        watch, found = HangWatch(Pace(Timeouts(hang=30, hang_warning=math.inf))), None
        for now in (40, 41):
            nodes = nodes_of(ranks, now, watch.stack_request, 1, lambda n, t=threads: tuple(t[n]))
            found = watch.review(list(nodes), now)
        assert isinstance(found, Incident), name
        yield name, Verdict(found)
