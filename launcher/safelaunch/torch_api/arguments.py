"""From torch's `LaunchConfig` to our command line."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from safelaunch.cli import devices
from safelaunch.torch_api.errors import Unsupported
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.notices import warning
from safelaunch_agent.net import ip
from safelaunch_agent.output.console import say_now
from safelaunch_agent.output.log_layout import LOGS_PLUGINS

TORCHS_SHUTDOWN_TIMEOUT, TORCHS_EXIT_BARRIER_TIMEOUT = 30, 300


def for_config(config: Any, places_nodes: bool, recovers: bool) -> list[str]:
    """torch's defaults are left out where ours follow from SLURM, or from `--recover`."""
    shutdown = getattr(config, "shutdown_timeout", None)  # older releases lack the later fields
    barrier = getattr(config, "exit_barrier_timeout", None)
    numa = getattr(config, "numa_options", None)
    values = {
        "nnodes": f"{config.min_nodes}:{config.max_nodes}",
        "nproc-per-node": config.nproc_per_node,
        "role": config.role,
        "rdzv-id": config.run_id,
        "max-restarts": None if recovers else config.max_restarts,
        "monitor-interval": config.monitor_interval,
        "log-line-prefix-template": config.log_line_prefix_template,
        "event-log-handler": getattr(config, "event_log_handler", None),
        "signals-to-handle": getattr(config, "signals_to_handle", None),
        "shutdown-timeout": None if shutdown == TORCHS_SHUTDOWN_TIMEOUT else shutdown,
        "exit-barrier-timeout": None if barrier == TORCHS_EXIT_BARRIER_TIMEOUT else barrier,
        "numa-binding": numa and _numa_mode(numa, config.nproc_per_node),
        "duplicate-stdout-filters": _texts(getattr(config, "duplicate_stdout_filters", None)),
        "duplicate-stderr-filters": _texts(getattr(config, "duplicate_stderr_filters", None)),
    }
    has_filters = values["duplicate-stdout-filters"] or values["duplicate-stderr-filters"]
    values |= _logs(config.logs_specs, bool(has_filters))
    if not places_nodes:
        values |= _meeting(config)
    words = [f"--{name}={value}" for name, value in values.items() if value is not None]
    return words + ["--virtual-local-rank"] * getattr(config, "virtual_local_rank", False)


def for_command(program: str, args: Sequence[Any]) -> list[str]:
    """What torchrun has made of a script is turned back into one, so that `--preload` works."""
    words = list(map(str, args))
    if program == os.environ.get("PYTHON_EXEC", sys.executable):
        match words:
            case ["-u", "-m", _, *_]:
                return ["--module", "--", *words[2:]]
            case ["-u", script, *_] if not script.startswith("-"):
                return ["--", *words[1:]]
    return ["--no-python", "--", program, *words]


def _numa_mode(numa: Any, ranks: int) -> str | None:
    mode: str = numa.affinity_mode.value
    if numa.should_fall_back_if_binding_fails:
        try:
            devices.cpus_near_gpus(mode, ranks)
        except LaunchError as error:
            say_now(warning(f"the ranks run unbound, as numa_options allows: {error}"))
            return None
    return mode


def _meeting(config: Any) -> dict[str, object]:
    conf = dict(config.rdzv_configs)
    node_rank = conf.pop("rank", None) if config.rdzv_backend == "static" else None
    if node_rank == 0 and not _is_here(config.rdzv_endpoint):
        node_rank = None  # it is only the tool's default, and srun's step knows better
    return {
        "rdzv-backend": config.rdzv_backend,
        "rdzv-endpoint": config.rdzv_endpoint,
        "node-rank": node_rank,
        "rdzv-conf": ",".join(f"{key}={value}" for key, value in conf.items() if value != ""),
        "local-addr": config.local_addr,
    }


def _is_here(endpoint: str) -> bool:
    try:
        return any(map(ip.is_local, ip.resolve(endpoint.rpartition(":")[0].strip("[]"))))
    except (OSError, UnicodeError):
        return False


def _logs(specs: Any, has_filters: bool) -> dict[str, object]:
    folder = specs.root_log_dir
    redirects, tee = _masks(specs._redirects), _masks(specs._tee)
    if _is_torchs_temporary(folder) and redirects == tee == "0" and not has_filters:
        with contextlib.suppress(OSError):  # it would stay empty, and for ever
            os.rmdir(folder)
        folder = None
    return {
        "log-dir": folder,
        "redirects": redirects,
        "tee": tee,
        "local-ranks-filter": ",".join(map(str, specs._local_ranks_filter or ())),
        "logs-specs": _plugin_name(type(specs)),
    }


def _is_torchs_temporary(folder: str) -> bool:
    return folder.startswith(os.path.join(tempfile.gettempdir(), "torchelastic_"))


def _masks(streams: Any) -> str:
    if isinstance(streams, Mapping):
        return ",".join(f"{rank}:{int(mask)}" for rank, mask in streams.items()) or "0"
    return str(int(streams))


def _texts(texts: Sequence[str] | None) -> str | None:
    return ",".join(each.replace(",", ",,") for each in texts) if texts else None


def _plugin_name(kind: type) -> str | None:
    if kind.__name__ == "DefaultLogsSpecs":
        return None
    from importlib import metadata  # slow to import, and seldom needed

    for entry in metadata.entry_points(group=LOGS_PLUGINS):
        if entry.load() is kind:
            return entry.name
    raise Unsupported(f"logs_specs is a {kind.__name__}, which is no {LOGS_PLUGINS} plugin")
