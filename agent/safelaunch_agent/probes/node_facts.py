"""Gathers what a node tells the head of itself. It reads files, and starts no torch or driver."""

import contextlib
import hashlib
import os
import platform
import re
import resource
import sys
from collections.abc import Mapping
from importlib.machinery import PathFinder
from pathlib import Path

from safelaunch_agent.model.job_spec import Command, JobSpec
from safelaunch_agent.model.set_up import DRIVER, GLOO_INTERFACE, HIDDEN, NCCL_INTERFACE, NodeFacts
from safelaunch_agent.probes import fabric, gpu_runtime, procfs
from safelaunch_agent.system.linux import HOST

DIGESTED_BYTES = 2**20
GPU_DRIVERS = ("nvidia", "amdgpu")
COMPARED = ("NCCL_", "GLOO_")
# Only these values leave the node: those that name a thing of the machine's, and small numbers.
PUBLIC = re.compile(
    r"\w+_(IFNAME|HCA|DEBUG|SUBSYS|ALGO|PROTO|NET|LEVEL|TRANSPORT)=.{0,300}"
    r"|(?!\w*(KEY|TOKEN|SECRET|PASS|PIN\b))\w+=-?\d{0,3}"
)


def gather(spec: JobSpec) -> NodeFacts:
    """It blocks for as long as the script's file system does."""
    environment = {**os.environ, **spec.environment}
    variables = _variables(environment)
    script, kinds = script_of(spec.command), _gpu_kinds()
    tasks_own = spec.devices[0] if spec.per_task and spec.devices else {}
    choices = gpu_runtime.visibility({**environment, **tasks_own}).choices()
    gpus = len(kinds if choices is None else choices)
    memlock, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return NodeFacts(
        HOST,
        spec.ranks,
        network(),
        script=script,
        script_digest=digest_of(script),
        versions=_versions(spec.command),
        gpus=min(gpus, 1) if spec.per_task else gpus,  # there, the number follows the tasks
        gpu_kinds=tuple(sorted(set(kinds))),
        cpus=len(frozenset().union(*spec.cpus) if spec.cpus else os.sched_getaffinity(0)),
        machines_cpus=os.cpu_count() or 0,
        holding=spec.holding,
        variables=variables,
        interfaces=fabric.interfaces() if {GLOO_INTERFACE, NCCL_INTERFACE} & {*variables} else (),
        tmpdir_length=len(os.fsencode(environment.get("TMPDIR", "").rstrip("/"))),
        ports=fabric.ports(),
        has_verbs=fabric.has_verbs(),
        memlock=None if memlock == resource.RLIM_INFINITY else memlock,
    )


def network() -> str:
    """The machine, and its network namespace."""
    with contextlib.suppress(OSError):
        return (
            f"{procfs.read('sys/kernel/random/boot_id')[:8]}-{os.stat('/proc/self/ns/net').st_ino}"
        )
    return HOST


def script_of(command: Command) -> str:
    """For `-m`, its file is looked for as Python would, but no package is imported."""
    if command.program[0] != sys.executable or command.program[-1] != "-m":
        return _as_text(command.script or "")
    folders, found = [os.curdir, *sys.path], None
    for name in (*command.arguments[0].split("."), "__main__"):
        if not (folders and (found := PathFinder.find_spec(name, folders))):
            break
        folders = list(found.submodule_search_locations or ())
    return _as_text((found and found.origin) or "")


def _as_text(path: str) -> str:
    """A message can hold no name that is not UTF-8, so such a file is not compared."""
    return path if path.isprintable() else ""


def digest_of(script: str) -> str | None:
    file = Path(script, "__main__.py") if os.path.isdir(script) else Path(script)
    with contextlib.suppress(OSError):
        if file.is_file():  # to read a pipe would empty it
            with file.open("rb") as opened:
                start = opened.read(DIGESTED_BYTES)
            return f"{hashlib.sha256(start).hexdigest()[:16]}-{file.stat().st_size}"
    return None


def _versions(command: Command) -> dict[str, str]:
    """Beneath a wrapper, the ranks' Python may be any."""
    drivers = (fabric.read_text(Path("/sys/module", each, "version")) for each in GPU_DRIVERS)
    versions = {DRIVER: next(filter(None, drivers), "")}
    if command.program[0] == sys.executable:
        versions |= {"Python": platform.python_version(), "torch": gpu_runtime.torch_version()}
    return {name: version for name, version in versions.items() if version}


def _gpu_kinds() -> list[str]:
    """By the PCI bus. NVML takes seconds to start where the driver is not kept loaded."""
    devices = (e for name in GPU_DRIVERS for e in Path("/sys/bus/pci/drivers", name).glob("*:*"))
    return [
        ":".join(fabric.read_text(each / part).removeprefix("0x") for part in ("vendor", "device"))
        for each in devices
    ]


def _variables(environment: Mapping[str, str]) -> dict[str, str]:
    """NCCL takes from its two files what the environment does not set."""
    own_file = environment.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    files = (fabric.read_text(Path(each)) for each in ("/etc/nccl.conf", own_file))
    lines = (line.partition("=") for text in files for line in text.splitlines())
    settings = {name: value for name, _, value in lines} | dict(environment)
    return {
        name: value if PUBLIC.fullmatch(f"{name}={value}") and value.isprintable() else _hide(value)
        for name, value in sorted(settings.items())
        if name.startswith(COMPARED) and name.isidentifier()
    }


def _hide(value: str) -> str:
    """Enough to tell two values apart, and too little to confirm a guess."""
    return HIDDEN + hashlib.sha256(os.fsencode(value)).hexdigest()[:4]
