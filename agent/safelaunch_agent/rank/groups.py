"""Follows the script's default process group, from its init to its destroy."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from safelaunch_agent.import_hooks import after_import
from safelaunch_agent.protocol.rank_messages import Initialised, Initialising, RankConfig, Report
from safelaunch_agent.rank import torch_private
from safelaunch_agent.rank.link import Link
from safelaunch_agent.rank.stores import Stores
from safelaunch_agent.rank.torch_private import Hook


class Groups:
    def __init__(self, config: RankConfig, link: Link) -> None:
        self._config = config
        self._link = link
        self._c10d: Any = None  # `sys.modules` is empty by the time that destructors call us
        self._stores = Stores(config)
        self._has_jobs_size = self.job_wide = False
        self.generation = 1  # of the job-wide group; it numbers the barriers
        self.ever_initialised = False
        # Held while the heartbeat thread looks into torch, and to change what it may look at.
        self.lock = threading.RLock()
        self.own_rank: int | None = None  # None while there is no group to look at
        self.created_ns = 0
        self.graph_captured = False

    def install(self, around_destroy: Callable[[], AbstractContextManager[None]]) -> None:
        def rendezvous(*args: Any, **kwargs: Any) -> Any:
            self._report(Initialising())
            return self._stores.rendezvous(*args, **kwargs)

        def destroy(original: Callable[..., None], group: Any = None) -> None:
            if group is not None and group is not self._c10d.GroupMember.WORLD:
                with self.lock:
                    return original(group)
            with around_destroy() if self.spans_job() else contextlib.nullcontext():
                with self.lock:
                    self.own_rank = None
                return original(group)

        torch_private.wrappers.update(
            {
                Hook.DESTROY: destroy,
                Hook.DEFAULT_GROUP_CHANGE: self._change_default_group,
                Hook.INIT_RENDEZVOUS: rendezvous,
                Hook.STORE_CREATION: self._stores.create,
                Hook.GRAPH_CAPTURE: self._capture,
            }
        )
        after_import(torch_private.C10D, lambda c10d: setattr(self, "_c10d", c10d))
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

    def destroy_for_script(self) -> None:
        """The script never asked for this call, so it must neither hang nor show."""
        if self.own_rank is None or self.graph_captured:  # NCCL would wait for the graphs' end
            return
        with self.lock:
            self.own_rank = None
        _silence_late_errors()
        with contextlib.suppress(Exception), torch_private.registry_preserved():
            self._c10d.destroy_process_group()

    def _change_default_group(self, update: Callable[[Any], None], group: Any) -> None:
        update(group)
        if group is None:
            with self.lock:
                self.own_rank = None
            self.generation += self.job_wide
            self.job_wide = False
            self._stores.group_ended()
        else:
            self._stores.group_created()
            # The recorder keeps an earlier group's entries, and only their time tells them apart.
            self.created_ns = time.time_ns() if self.ever_initialised else 0
            self.own_rank, self.ever_initialised = group.rank(), True
            simulated = self._c10d.get_backend(group) == "fake"
            self._has_jobs_size = group.size() == self._config.world_size > 1 and not simulated
            self.spans_job()  # now, while the store is sure to be there
            self._report(Initialised())

    def _report(self, report: Report) -> None:
        if not self._link.inherited:
            self._link.call(report)

    def _capture(self, begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.lock:
            self.graph_captured = True
        return begin(*args, **kwargs)

    def _disown(self) -> None:
        self.lock = threading.RLock()
        self.own_rank = None


def _silence_late_errors() -> None:
    """A daemon thread or a `__del__` may run a collective on the group that we shut down."""

    def unless_from_c10d(hook: Callable[[Any], object]) -> Callable[[Any], None]:
        def filtered(failure: Any) -> None:
            trace = failure.exc_traceback
            while trace and trace.tb_frame.f_globals.get("__name__") != c10d:
                trace = trace.tb_next
            if trace is None:
                hook(failure)

        return filtered

    c10d = torch_private.C10D  # bound now: our globals may be gone when the hooks run
    sys.unraisablehook = unless_from_c10d(sys.unraisablehook)
    threading.excepthook = unless_from_c10d(threading.excepthook)
