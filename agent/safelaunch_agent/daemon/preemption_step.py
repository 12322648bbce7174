"""Hears a preemption for a job that runs in the batch script itself, as on one node.

SLURM begins the grace with a SIGTERM, or the job's own `--signal`, to its steps, and spares the
batch script. So an idle step listens for it. To poll the controller instead would cost part of the
grace, and requests from each task of a large array.

Under torchrun such a job would hear nothing until the grace is over, and might finish within it.
So the signal is passed on only if every rank can heed it.
"""

import contextlib
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence

from safelaunch_agent.model.events import Signalled
from safelaunch_agent.model.job_spec import FORWARDED_SIGNALS
from safelaunch_agent.model.notices import Sayer
from safelaunch_agent.model.timeouts import LAST_MOMENT
from safelaunch_agent.process.rank_process import RankProcess
from safelaunch_agent.slurm import commands, srun
from safelaunch_agent.slurm.answers import SlurmError
from safelaunch_agent.system import helpers
from safelaunch_agent.system.tasks import in_thread, spawn

# It prints the number of each signal. It ends with its stdin, so it cannot outlive us.
LISTENER = """
for number; do trap "echo $number; again=1" "$number"; done
again=1; while [ "$again" ]; do again=; read -r _; done
"""
SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, *FORWARDED_SIGNALS)


@contextlib.contextmanager
def listening(
    plain_id: str,
    node: str,
    ranks: Callable[[], Sequence[RankProcess]],
    post: Callable[[Signalled], None],
    say: Sayer,
) -> Iterator[None]:
    program = "--job-name=safelaunch-preemption", "/bin/sh", "-c", LISTENER, "sh"
    numbers = (str(each.value) for each in SIGNALS)
    command, variables = srun.beside_job(plain_id, node, (*program, *numbers))
    process = subprocess.Popen(
        command,
        env=variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    )
    helpers.pids.add(process.pid)

    async def listen() -> None:
        assert process.stdout
        while line := await in_thread(process.stdout.readline):
            if number := next((each for each in SIGNALS if line == b"%d\n" % each), None):
                await hear(number)

    async def hear(number: signal.Signals) -> None:
        running = [rank for rank in ranks() if not rank.exited]
        if running and all(rank.can_heed(number) for rank in running):
            # Any other signal to the steps would not have reached this job under torchrun.
            if number == signal.SIGTERM or await in_thread(_is_preempted, plain_id):
                post(Signalled(number))
        elif await in_thread(_is_preempted, plain_id):
            say(f"SLURM preempts the job; it runs on, since not every rank can heed {number.name}")

    task = spawn(listen())
    try:
        yield
    finally:
        task.cancel()
        assert process.stdin
        process.stdin.close()
        try:
            process.wait(LAST_MOMENT)
        except subprocess.TimeoutExpired:  # it still waits for the controller
            process.kill()
            process.wait()


def _is_preempted(plain_id: str) -> bool:
    try:
        return bool(commands.job(plain_id).preemption_grace)
    except SlurmError:
        return False
