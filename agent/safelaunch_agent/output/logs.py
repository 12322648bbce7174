"""A node's log folders and relays, over all its attempts."""

import contextlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from string import Template

from safelaunch_agent.model.incidents import Incident
from safelaunch_agent.model.job_spec import LogSpec
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.messages import Placement
from safelaunch_agent.model.notices import warning
from safelaunch_agent.output.console import Console
from safelaunch_agent.output.log_files import FilteredLog, LogFile, open_log
from safelaunch_agent.output.log_layout import Layout, default_layout, plugin_layout
from safelaunch_agent.output.relay import Relay
from safelaunch_agent.system.linux import HOST
from safelaunch_agent.system.tasks import in_thread

DEFAULT_PREFIX = "[${role_name}${local_rank}]:"


class Logs:
    def __init__(self, spec: LogSpec, role: str, console: Console, scratch: Path) -> None:
        """What nobody has asked to keep goes to `scratch`."""
        self._spec = spec
        self._role = role
        self._console = console
        self._scratch = scratch
        self._run_folder: Path | None = None
        self._layout = Layout([], ("", ""), [])
        self._first_rank = self._checks = 0
        self._relays: list[Relay] = []
        self._stderr_relays: dict[int, Relay] = {}  # by local rank

    @property
    def are_kept(self) -> bool:
        return bool(self._spec.directory)

    @property
    def kept_folder(self) -> Path | None:
        """This run's, once there is one under --log-dir."""
        return self._run_folder if self.are_kept else None

    async def begin_attempt(self, placement: Placement, variables: list[dict[str, str]]) -> None:
        """Adds to each rank's `variables`, as torch's `LogsSpecs` do."""
        try:
            self._layout = await in_thread(self._lay_out, placement, variables)
        except OSError as error:
            raise LaunchError(f"cannot make the log folder: {error}; check --log-dir") from None
        self._first_rank = placement.first_rank
        self._relays = [relay for relay in self._relays if relay.is_alive()]
        for own, added in zip(variables, self._layout.variables, strict=True):
            own |= added

    def _lay_out(self, placement: Placement, variables: list[dict[str, str]]) -> Layout:
        spec = self._spec
        if placement.checking:
            self._checks += 1
            return default_layout(spec, None)
        if spec.plugin:
            return plugin_layout(spec, variables)
        if spec.directory == os.devnull:
            return default_layout(spec, None)
        if self._run_folder is None:
            root = self._choose_root()
            os.makedirs(root, exist_ok=True)
            prefix = placement.run_id.replace("/", "_")
            self._run_folder = Path(tempfile.mkdtemp(prefix=f"{prefix}_", dir=root))
        elif self._run_folder.is_relative_to(self._scratch):  # nobody will look there
            shutil.rmtree(self._run_folder, ignore_errors=True)
        return default_layout(
            spec, self._run_folder / f"attempt_{placement.attempt - self._checks}"
        )

    def _choose_root(self) -> str:
        """Unasked, a folder outlasts the job only if it holds output that is nowhere else."""
        spec = self._spec
        if spec.directory:
            return spec.directory
        streams = enumerate(zip(spec.redirects, spec.tee, strict=True))
        only_in_files = any(
            redirect & ~tee or (tee and spec.shown_ranks and rank not in spec.shown_ranks)
            for rank, (redirect, tee) in streams
        )
        if only_in_files or spec.stdout_filters or spec.stderr_filters:
            root = tempfile.mkdtemp(prefix="torchelastic_")
            self._console.say(f"the logs of {HOST} are in {root}")
            return root
        return str(self._scratch / "logs")

    def hides_stdout(self, local_rank: int) -> bool:
        stdout = self._layout.streams[local_rank][0]
        return stdout.path is not None and not stdout.tee

    @contextlib.contextmanager
    def open_streams(self, local_rank: int) -> Iterator[list[int]]:
        stdout, stderr = self._layout.streams[local_rank]
        console = self._console
        # Streams that end in one place share one pipe, or their order would be lost.
        shared = stdout == stderr and (stdout.path or console.stdout is console.stderr)
        with contextlib.ExitStack() as opened:
            relay = self._stderr_relays[local_rank] = self._start_relay(local_rank, 1)
            opened.callback(os.close, relay.inlet)
            if shared and not stdout.tee:
                inlet = os.dup(relay.inlet)
            elif stdout.path and not stdout.tee:
                inlet = open_log(stdout.path)
            else:
                inlet = self._start_relay(local_rank, 0).inlet
            opened.callback(os.close, inlet)
            yield [inlet, relay.inlet]

    def _start_relay(self, local_rank: int, index: int) -> Relay:
        stream, console = self._layout.streams[local_rank][index], self._console
        prefix = self._prefix(local_rank) if stream.tee else b""
        logs = [LogFile(stream.path, console.say)] if stream.path else []
        filters = (self._spec.stdout_filters, self._spec.stderr_filters)[index]
        if stream.tee and filters:
            wanted = [os.fsencode(each) for each in filters]
            logs.append(FilteredLog(self._layout.filtered[index], console.say, prefix, wanted))
        screen = (console.stdout, console.stderr)[index]
        relay = Relay(screen if stream.tee or not stream.path else None, prefix, logs)
        relay.start()
        self._relays.append(relay)
        return relay

    def _prefix(self, local_rank: int) -> bytes:
        prefix = Template(self._spec.prefix_template or DEFAULT_PREFIX).safe_substitute(
            role_name=self._role,
            rank=self._first_rank + local_rank,
            local_rank=local_rank,
            hostname=HOST,
        )
        return os.fsencode(prefix)

    def end_of_stderr(self, local_rank: int) -> str:
        return self._stderr_relays[local_rank].tail().decode(errors="replace")

    def silence_of_stderr(self, local_rank: int) -> float:
        return time.monotonic() - self._stderr_relays[local_rank].last_output

    def time_since_traceback(self, local_rank: int) -> float:
        return time.monotonic() - self._stderr_relays[local_rank].last_traceback

    def are_held_up(self) -> bool:
        """By a slow reader or disk. Whoever writes more then waits for us."""
        return any(relay.is_held_up for relay in self._relays)

    def wait_until_written(self, leaves_writers: bool) -> None:
        for relay in self._relays:
            relay.finish(leaves_writers)

    def write_error_file(self, path: str, cause: Incident, timestamp: float) -> None:
        """What the culprit's `@record` wrote, if it ran here; otherwise what we know."""
        details = {"py_callstack": "", "timestamp": str(int(timestamp))}
        error = {"message": {"message": str(cause), "extraInfo": details}}
        local_rank = -1 if cause.rank is None else cause.rank - self._first_rank
        if 0 <= local_rank < len(self._layout.variables):
            recorded = self._layout.variables[local_rank].get("TORCHELASTIC_ERROR_FILE", "")
            with contextlib.suppress(OSError, ValueError):
                content = json.loads(Path(recorded).read_bytes())
                error = content if isinstance(content, dict) and "message" in content else error
        if isinstance(error["message"], dict):
            error["message"]["errorCode"] = cause.exit_code  # type: ignore[assignment]
        try:
            Path(path).write_text(json.dumps(error))
        except OSError as failure:
            self._console.say(warning(f"cannot write TORCHELASTIC_ERROR_FILE: {failure}"))
