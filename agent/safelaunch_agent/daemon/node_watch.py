"""Under `--recover`, the head asks SLURM which of the job's nodes are out of service."""

import asyncio
from collections.abc import Callable, Sequence

from safelaunch_agent.model.events import NodesUnfit
from safelaunch_agent.model.notices import Sayer
from safelaunch_agent.model.slurm_states import NODES_POLL, NodeState, QueueState
from safelaunch_agent.slurm import commands
from safelaunch_agent.slurm.answers import NoAnswer, SlurmError
from safelaunch_agent.system.tasks import in_thread, wait_at_most

SHORTEST_POLL = 3.0


class NodeWatch:
    def __init__(
        self,
        job_id: str,
        nodes: Sequence[str],
        post: Callable[[NodesUnfit], None],
        say: Sayer,
    ) -> None:
        self._job_id = job_id
        self._nodes = nodes
        self._post = post
        self._say = say
        self._has_news = asyncio.Event()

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

    async def _keep_asking(self, ask: Callable[[], dict[str, str]]) -> None:
        while True:
            self._has_news.clear()
            try:
                if unfit := await in_thread(ask):
                    self._post(NodesUnfit(unfit))
            except NoAnswer:
                pass
            await asyncio.sleep(SHORTEST_POLL)
            await wait_at_most(self._has_news, NODES_POLL - SHORTEST_POLL)

    def _ask_for_nodes(self) -> dict[str, str]:
        return {
            each.name: f"SLURM has it {each.state.value} ({each.reason})"
            for each in commands.nodes(self._nodes)
            if each.state is not NodeState.UP
        }

    def _ask_for_job(self) -> dict[str, str]:
        """For sites that hide their nodes. A job loses any that is set DOWN."""
        job = commands.job(self._job_id)
        kept = set(job.nodes if job.state is QueueState.RUNNING else self._nodes)
        return {name: "SLURM has taken it from the job" for name in self._nodes if name not in kept}
