"""Follows the script's default process group, from its init to its destroy."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from safelaunch_agent.model.rank_messages import Initialised, Initialising, RankConfig
from safelaunch_agent.rank import gaps, hooks, torch_private
from safelaunch_agent.rank.ending import async_saves, exit_status, late_errors
from safelaunch_agent.rank.evidence import gpu_marks
from safelaunch_agent.rank.groups.graphs import Graphs
from safelaunch_agent.rank.groups.stores import Stores
from safelaunch_agent.rank.hooks import C10D, Hook
from safelaunch_agent.rank.link.agent_link import AgentLink
from safelaunch_agent.rank.startup.import_hooks import after_import

MOST_REMEMBERED = 64


class Groups:
    def __init__(self, config: RankConfig, link: AgentLink) -> None:
        self._config = config
        self._link = link
        self._c10d: Any = None  # `sys.modules` is empty by the time that destructors call us
        self._stores = Stores(config, link)
        self._has_jobs_size = self.job_wide = False
        self.generation = 1  # of the job-wide group; it numbers the barriers
        self.ever_tried = self.ever_initialised = False
        # Held while the heartbeat thread looks into torch, and to change what it may look at.
        self.lock = threading.RLock()
        self.own_rank: int | None = None  # None while there is no group to look at
        self.created_ns = 0
        self.creating = 0  # how many threads are making a group
        self.graphs = Graphs(lambda: self.lock)
        # Subgroups on a GPU as they were last, since a peer may still want something of them.
        self.destroyed: tuple[torch_private.Group, ...] = ()
        self._withheld: list[Any] = []  # NCCL backends that the script has asked to shut down

    def install(
        self,
        around_destroy: Callable[[], AbstractContextManager[bool]],
        around_subgroups_destroy: Callable[[str | None], AbstractContextManager[None]],
    ) -> None:
        """`around_destroy` says whether NCCL's shutdown would wait in vain."""

        def rendezvous(*args: Any, **kwargs: Any) -> Any:
            self.ever_tried = True
            self._link.call(Initialising())
            return hooks.without_own_frames(self._stores.rendezvous(*args, **kwargs))

        def destroy(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
            if len(args) + len(kwargs) > 1 or kwargs.keys() - {"group"}:
                return original(*args, **kwargs)  # for its own complaint
            group = next(iter((*args, *kwargs.values())), None)
            if group is not None and group is not self._c10d.group.WORLD:
                with around_subgroups_destroy(name := torch_private.name_of(group)), self.lock:
                    self._remember(name)
                    self.graphs.release([name or ""])
                    return original(group)
            if not exit_status.error_in_flight():
                async_saves.wait_for_all(self._config.rank)
            with around_destroy() if self.spans_job() else contextlib.nullcontext(False) as in_vain:
                with self.lock:
                    self.own_rank = None
                # NCCL's shutdown waits for the peers, which an exception may have left behind. An
                # abort would cut them off, though the script may yet catch it. So it is put off.
                if in_vain or exit_status.error_in_flight():
                    with contextlib.suppress(Exception), gaps.costing(torch_private.END_GROUPS):
                        self._withheld += torch_private.withhold_nccl()
                self.graphs.release(self.graphs.captured_groups)
                return original(group)

        hooks.add(Hook.DESTROY, destroy)
        hooks.add(Hook.DEFAULT_GROUP_CHANGE, self._change_default_group)
        hooks.add(Hook.RENDEZVOUS, rendezvous)
        hooks.add(Hook.STORE_CREATION, self._stores.create)
        hooks.add(Hook.GROUP_CREATION, self._create_group)
        hooks.add(Hook.GROUP_REGISTRATION, gpu_marks.register_group)
        self.graphs.install()
        after_import(C10D, lambda c10d: setattr(self, "_c10d", c10d))
        os.register_at_fork(after_in_child=self._disown)

    @property
    def joins_whole_job(self) -> bool:
        """Whether the init under way needs every rank of the job, and nobody else."""
        return self._stores.is_for_whole_job

    def spans_job(self) -> bool:
        if self.own_rank is None:
            return False
        if not self.job_wide:
            self.job_wide = self._has_jobs_size and self._stores.all_ranks_attended()
        return self.job_wide

    def destroy_for_script(self, let_finish: bool) -> None:
        """The script never asked for this call, so it must neither hang nor show.

        NCCL is aborted, as torch's destructor would do: a shutdown waits for what is pending. That
        is right only where the script itself has asked for one, and has then ended well.
        """
        if self.own_rank is None and not self._withheld:
            return
        with self.lock:
            has_group, self.own_rank = self.own_rank is not None, None
        late_errors.hide_those_of(C10D)  # a daemon thread or a `__del__` may still use the group
        self.graphs.release()
        with contextlib.suppress(Exception), gaps.costing(torch_private.END_GROUPS):
            if let_finish:
                self._shut_down_withheld()
            if has_group:
                with torch_private.registry_preserved():
                    self._withheld += torch_private.withhold_nccl()
                    self._c10d.destroy_process_group()
            torch_private.abort(self._withheld)

    def _remember(self, name: str | None) -> None:
        with contextlib.suppress(Exception):  # the heartbeat meets the same error, and reports it
            own = [each for each in torch_private.list_groups() if each.name == name]
            if name not in self.graphs.captured_groups:  # whose count means nothing
                on_nccl = [each for each in own if each.backend == "nccl" and each.counted]
                self.destroyed = (*self.destroyed, *on_nccl)[-MOST_REMEMBERED:]

    def _shut_down_withheld(self) -> None:
        backends, self._withheld = self._withheld, []
        with gaps.costing(torch_private.END_GROUPS):
            torch_private.shut_down(backends)

    def _create_group(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._shut_down_withheld()
        torch_private.turn_recorder_on()
        torch_private.have_nccl_name_its_threads()
        torch_private.shorten_pause_before_abort()
        self.ever_tried = True
        if self.own_rank is None:  # so this is the default group; its size and rank come first
            self._stores.report_if_unusual(*args[:2][::-1], has_store=True)
        with self.lock:
            self.creating += 1
        try:
            return create(*args, **kwargs)
        finally:
            with self.lock:
                self.creating -= 1

    def _change_default_group(
        self, update: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        result = update(*args, **kwargs)
        if (group := self._c10d.group.WORLD) is None:
            with self.lock:
                self.own_rank = None
            self.generation += self.job_wide
            self.job_wide = False
            self.graphs.captured_groups, self.destroyed = set(), ()
            self._stores.group_ended()
        else:
            self._stores.group_created()
            # The recorder keeps an earlier group's entries, and only their time tells them apart.
            self.created_ns = time.time_ns() if self.ever_initialised else 0
            self.own_rank, self.ever_initialised = group.rank(), True
            simulated = self._c10d.get_backend(group) == "fake"
            self._has_jobs_size = group.size() == self._config.world_size > 1 and not simulated
            self.spans_job()  # now, while the store is sure to be there
            uses_nccl = "nccl" in str(self._c10d.get_backend_config(group))
            if reply := self._link.call(Initialised(self.job_wide, uses_nccl)):
                self.generation = max(self.generation, reply.earlier_groups + 1)
        return result

    def _disown(self) -> None:
        self.lock = threading.RLock()
        self.own_rank = None
