"""Questions that only torch can answer. A child asks them, since the agent never imports it."""

import contextlib
import os
import signal
import subprocess
import sys
import warnings
from typing import Any

import msgspec

from safelaunch_agent.runtime import linux
from safelaunch_agent.runtime.log_layout import Layout, Stream
from safelaunch_agent.runtime.spec import LaunchError, LogSpec

LOGS_PLUGINS = "torchrun.logs_specs"


def count_devices(kind: str) -> int | None:
    """Zero if there is none, and None if torch knows no such kind."""
    count: int | None = _ask("_count_devices", kind)
    return count


def gpu_pci_addresses() -> list[str]:
    return msgspec.convert(_ask("_gpu_pci_addresses"), list[str])


def plugin_layout(spec: LogSpec, variables: list[dict[str, str]]) -> Layout:
    return msgspec.convert(_ask("_plugin_layout", spec, variables), Layout)


def _ask(question: str, *arguments: object) -> Any:
    child = subprocess.run(
        [*linux.python_command(__name__), question, str(os.getpid())],
        input=msgspec.json.encode(arguments),
        capture_output=True,
    )
    if child.returncode:
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise LaunchError(f"torch failed at{question.replace('_', ' ')}: {last_line}")
    return msgspec.json.decode(child.stdout)


def main() -> None:
    question, parent = sys.argv[1:]
    linux.signal_at_parents_death(signal.SIGKILL, int(parent))
    warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(sys.stderr):
        answer = globals()[question](*msgspec.json.decode(sys.stdin.buffer.read()))
    sys.stdout.buffer.write(msgspec.json.encode(answer))


def _count_devices(kind: str) -> int | None:
    import torch

    if kind == "auto":
        module = getattr(torch, "accelerator", torch.cuda)
    elif kind in ("gpu", "xpu", torch._C._get_privateuse1_backend_name()):
        module = getattr(torch, "cuda" if kind == "gpu" else kind, None)
    else:
        return None
    return int(module.device_count()) if module and module.is_available() else 0


def _gpu_pci_addresses() -> list[str]:
    import torch

    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [f"{g.pci_domain_id:04x}:{g.pci_bus_id:02x}:{g.pci_device_id:02x}.0" for g in gpus]


def _plugin_layout(encoded_spec: object, variables: list[dict[str, str]]) -> Layout:
    from importlib import metadata

    from torch.distributed.elastic.multiprocessing import Std

    spec = msgspec.convert(encoded_spec, LogSpec)
    plugin = next(iter(metadata.entry_points(group=LOGS_PLUGINS, name=str(spec.plugin)))).load()
    destinations = plugin(
        log_dir=spec.directory,
        redirects=dict(enumerate(map(Std, spec.redirects))),
        tee=dict(enumerate(map(Std, spec.tee))),
        local_ranks_filter=set(spec.shown_ranks) if spec.shown_ranks else None,
    ).reify(dict(enumerate(variables)))

    def stream(rank: int, paths: dict[int, str], teed: dict[int, str]) -> Stream:
        return Stream(paths.get(rank) or None, teed.get(rank, os.devnull) != os.devnull)

    return Layout(
        [
            (
                stream(rank, destinations.stdouts, destinations.tee_stdouts),
                stream(rank, destinations.stderrs, destinations.tee_stderrs),
            )
            for rank in range(len(variables))
        ],
        (
            getattr(destinations, "filtered_stdout", "") or os.devnull,
            getattr(destinations, "filtered_stderr", "") or os.devnull,
        ),
        variables,
    )
