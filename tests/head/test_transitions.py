"""The table of phases, and what leads through it."""

import signal

import pytest

from safelaunch_agent.head.transitions import STAGE_NEEDED, TRANSITIONS
from safelaunch_agent.model.events import Signalled, Source, StoreSeen
from safelaunch_agent.model.phases import Phase, Stage
from safelaunch_agent.model.signals import is_for_ranks, stops_job
from simulated_job import SimulatedJob


def test_the_store_closes_only_once_all_nodes_are_clear():
    ways_in = {trigger for (_, trigger), phase in TRANSITIONS.items() if phase is Phase.CLOSING}
    assert [STAGE_NEEDED[trigger] for trigger in ways_in] == [Stage.CLEAR]
    assert all(
        before in (Phase.GATHERING, Phase.CLOSING)
        for (before, _), after in TRANSITIONS.items()
        if after in (Phase.GATHERING, Phase.FINISHED)
    )


def test_a_store_that_stays_stopped_fails_the_job():
    job = SimulatedJob(heartbeat=10)
    job.nodes[0].handle(StoreSeen(stopped=True))
    job.wait(9)
    job.nodes[0].handle(StoreSeen(stopped=False))
    job.wait(9)
    assert job.exit_codes == [None, None]
    job.nodes[0].handle(StoreSeen(stopped=True))
    job.wait(11)
    assert job.root_cause == "node0: the store's process was stopped by a signal for 10 s"


@pytest.mark.parametrize(
    ("number", "source", "handled", "meaning"),
    [
        (signal.SIGTERM, Source.DIRECT, [signal.SIGTERM], "stop"),
        (signal.SIGTERM, Source.GUARD, [], None),
        (signal.SIGTERM, Source.CTL_STOP, [], "stop"),
        (signal.SIGTERM, Source.CTL_SIGNAL, [], "ranks"),
        (signal.SIGUSR1, Source.LAUNCHER, [signal.SIGTERM], "ranks"),
        (signal.SIGUSR1, Source.DIRECT, [signal.SIGUSR1], "stop"),
    ],
)
def test_what_a_signal_means(number, source, handled, meaning):
    event = Signalled(number, source)
    found = "stop" if stops_job(event, handled) else "ranks" if is_for_ranks(event) else None
    assert found == meaning
