"""Under `--recover`, the head asks SLURM how the job's nodes are, and whether it still runs."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Collection

from safelaunch_agent.daemon.requeueing import find_other_nodes
from safelaunch_agent.model.events import NodesUnfit, SlurmAnswered
from safelaunch_agent.model.job_spec import JobSpec
from safelaunch_agent.model.notices import Sayer
from safelaunch_agent.model.slurm_states import NODES_POLL, NodeState, QueueState
from safelaunch_agent.slurm import commands
from safelaunch_agent.slurm.answers import NoAnswer, SlurmError
from safelaunch_agent.system.tasks import in_thread, wait_at_most

SHORTEST_POLL = 3.0


class NodeWatch:
    def __init__(
        self,
        spec: JobSpec,
        known_bad: Callable[[], Collection[str]],
        post: Callable[[NodesUnfit | SlurmAnswered], None],
        say: Sayer,
    ) -> None:
        assert spec.slurm_job and spec.recovery
        self._job = spec.slurm_job
        self._recovery = spec.recovery
        self._nodes = spec.recovery.nodes
        self._least = spec.rendezvous.min_nodes
        self._known_bad = known_bad
        self._post = post
        self._say = say
        self._has_news = asyncio.Event()
        self._can_do_without = functools.cache(self._ask_for_others)  # a drain lasts for hours

    async def ask_until_answered(self) -> None:
        """If the job has been requeued, there is no answer, and SLURM ends this process."""
        while True:
            try:
                job = await in_thread(commands.job, self._job.id)
                if job.requeues == self._job.requeues:
                    self._post(SlurmAnswered())
                return
            except NoAnswer:
                await asyncio.sleep(SHORTEST_POLL)
            except SlurmError:  # a survivor would be refused alike
                self._post(SlurmAnswered())
                return

    def look_soon(self) -> None:
        self._has_news.set()

    async def run(self) -> None:
        """Each way is used until SLURM refuses it. After the last, the agents' silence must do."""
        for ask, loss in [
            (self._ask_for_nodes, "a node that is being drained will keep its ranks"),
            (self._ask_for_job, "a lost node is noticed only by its silence"),
        ]:
            try:
                await self._keep_asking(ask)
            except SlurmError as error:
                self._say(f"SLURM does not say how the nodes are ({error}), so {loss}")

    async def _keep_asking(self, ask: Callable[[], NodesUnfit]) -> None:
        while True:
            self._has_news.clear()
            with contextlib.suppress(NoAnswer):
                if (unfit := await in_thread(ask)).reasons:
                    self._post(unfit)
            await asyncio.sleep(SHORTEST_POLL)
            await wait_at_most(self._has_news, NODES_POLL - SHORTEST_POLL)

    def _ask_for_nodes(self) -> NodesUnfit:
        unfit = [each for each in commands.nodes(self._nodes) if each.state is not NodeState.UP]
        reasons = {each.name: f"SLURM has it {each.state.value} ({each.reason})" for each in unfit}
        bad = frozenset({*self._known_bad(), *reasons})
        taken = [each.name for each in unfit if each.state is NodeState.DOWN]
        is_choice = unfit and not taken and len(set(self._nodes) - bad) < self._least
        return NodesUnfit(reasons, not is_choice or self._can_do_without(bad), taken)

    def _ask_for_others(self, bad: frozenset[str]) -> bool:
        """In doubt the job stays, since a draining node lets it finish."""
        try:
            return find_other_nodes(self._job.id, self._recovery, bad, self._least)[2] is not None
        except NoAnswer:
            raise
        except SlurmError:
            return False

    def _ask_for_job(self) -> NodesUnfit:
        """For sites that hide their nodes. A job loses any that is set DOWN."""
        job = commands.job(self._job.id)
        kept = set(job.nodes if job.state is QueueState.RUNNING else self._nodes)
        taken = [name for name in self._nodes if name not in kept]
        return NodesUnfit(dict.fromkeys(taken, "SLURM has taken it from the job"), taken=taken)
