"""Finds processes, and tells what they are. One that is gone is no error."""

import contextlib
import os

import psutil
from psutil import Process as Process

from safelaunch_agent.diagnosis.ranks.bystanders import Program
from safelaunch_agent.probes import procfs


def below(pid: int) -> list[Process]:
    try:
        return [each for each in Process(pid).children(recursive=True) if is_alive(each)]
    except psutil.Error:
        return []


def own(pid: int) -> Process | None:
    """The process, if it descends from ours."""
    with contextlib.suppress(psutil.Error):
        if Process() in (process := Process(pid)).parents():
            return process
    return None


def in_group(leader: int) -> list[Process]:
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == leader:
                found.append(Process(pid))
    return found


def is_alive(process: Process) -> bool:
    try:
        # A process whose main thread has ended looks like a zombie while its other threads run.
        zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return process.is_running() and not zombie
    except psutil.Error:
        return False


def command_of(process: Process) -> str:
    try:
        return " ".join(process.cmdline()) or process.name()
    except psutil.Error:
        return "?"


def program_of(pid: int) -> Program:
    status = procfs.fields(pid, "status")
    name, command = status.get("Name", "?"), procfs.read(pid, "cmdline").replace("\0", " ").strip()
    streams = (procfs.target_of(pid, descriptor) for descriptor in (0, 1))
    pipes = (each if each.startswith("pipe:") else "" for each in streams)
    return Program(pid, int(status.get("PPid", 0)), name, command or name, *pipes)


def is_cleaner(process: Process) -> bool:
    """These remove leaked shared memory once their clients are gone, unless a signal ends them."""
    command = command_of(process)
    program = os.path.basename(command.partition(" ")[0])
    return program == "torch_shm_manager" or "resource_tracker import main" in command


def is_loader_worker(process: Process) -> bool:
    try:
        return process.name() == "pt_data_worker"
    except psutil.Error:
        return False
