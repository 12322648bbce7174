"""Real ranks for which something has run out."""

import os
import subprocess

import psutil
import pytest

from harness import Nodes, skip_outside_ci, without_torch

# It hides the cause, as the writer of torch does.
SAVE = """
    import os, sys
    def save(path, size):
        try:
            with open(path, "wb") as file:
                file.write(bytes(size))
        except OSError:
            return False
        return True
    def save_model(path, size):
        if not save(path, size):
            raise RuntimeError("unexpected pos 704 vs 598")
"""
REFUSE_WRITES = """
#define _GNU_SOURCE
#include <errno.h>
int fsync(int descriptor) { errno = EDQUOT; return -1; }
"""


def fail(lab, body, setup="true", options=()):
    """With a `small/` of 1 MiB and 8 inodes, and a /dev/shm of 1 MiB."""
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        skip_outside_ci("it needs user namespaces, for file systems of its own")
    (lab.folder / "small").mkdir()
    mounts = "mount -t tmpfs -o size=1m,nr_inodes=8 s small; mount -t tmpfs -o size=1m s /dev/shm"
    shell = "unshare", "-rm", "sh", "-c", f'{mounts}; {setup}; exec "$@"', "sh"
    run = lab.command(*shell, lab.safelaunch, *options, lab.script(f"{SAVE}    {body}"))
    assert run.finish()
    return Nodes([run]).diagnosis.replace(f"{lab.folder}/", "")


@without_torch
@pytest.mark.parametrize(
    ("body", "setup", "words", "advice"),
    [
        (
            "save_model('small/m.pt', 2 << 20)",
            "true",
            "is full (1 MiB), so small/m.pt is incomplete",
            "free some space",
        ),
        (
            "[save_model(f'small/{n}.pt', 1) for n in range(9)]",
            "true",
            "run out of inodes (8), so small/7.pt could not be written",
            "remove files",
        ),
        (
            "save_model('m.pt', 2 << 20)",
            "ulimit -f 1024",
            "no file may be larger than 512 KiB, so m.pt is incomplete",
            "raise `ulimit -f`",
        ),
        (
            "raise RuntimeError('unable to allocate shared memory: No space left on device')",
            "true",
            "/dev/shm on",
            "give the job a larger /dev/shm",
        ),
        (
            "kept = [(save_model('m.pt', 1), os.dup(0)) for _ in range(999)]",
            "ulimit -Sn 100",
            "it has run out of file descriptors (the limit is 100)",
            "close what",
        ),
    ],
    ids=["space", "inodes", "file size", "shared memory", "descriptors"],
)
def test_what_has_run_out_is_named_and_nothing_else(lab, body, setup, words, advice):
    verdict = fail(lab, body, setup)
    assert words in verdict and f"try: {advice}" in verdict
    findings = "is full", "no room", "run out", "no file may", "quota"
    assert sum(map(verdict.count, findings)) == 1


@without_torch
def test_a_quota(lab):
    """Simulated: as NFS does, the file system tells of it when the data is flushed."""
    source = lab.script(REFUSE_WRITES, "quota.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", lab.folder / "quota.so", source], check=True)
    verdict = fail(
        lab,
        "save_model('small/a/m.pt', 1)",
        "mkdir -p small/a/m.pt; export LD_PRELOAD=$PWD/quota.so",
    )
    assert "your quota on the file system small on" in verdict


@without_torch
def test_an_error_that_has_nothing_to_do_with_a_full_disk_gets_no_word_of_it(lab):
    verdict = fail(lab, "save('small/cache', 2 << 20); raise KeyError(7)")
    assert "full" not in verdict and "try:" not in verdict


@without_torch
def test_processes_and_the_agent_does_without_threads_meanwhile(lab):
    if os.getuid():
        skip_outside_ci("it needs root, to become a user who has no other process")
    script = lab.script("""
        import threading, time
        while True:
            threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
    """)
    user = 2_000_000 + os.getpid()
    for folder in (lab.folder, lab.temp):
        folder.chmod(0o777)
    may_read = "--inh-caps=+dac_override", "--ambient-caps=+dac_override"
    may_read += ("--securebits=+no_setuid_fixup",)
    limited = "prlimit", "--nproc=100", "setpriv", f"--reuid={user}", *may_read
    run = lab.command(*limited, lab.safelaunch, "--nproc-per-node=2", script)
    assert run.finish() == 1
    assert "your user has run out of processes and threads" in Nodes([run]).diagnosis


def test_a_store_that_has_run_out_of_descriptors_is_not_the_networks_fault(lab):
    script = lab.script("""
        import os, datetime, torch.distributed as dist
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        def connect():
            return dist.TCPStore(*address, timeout=datetime.timedelta(seconds=timeout))
        timeout = 600; stores = [connect()]
        print("connected"); open("gate").read()
        timeout = 3; stores += [connect() for _ in range(100)]
    """)
    gate, run = lab.gate(), lab.launch(script)
    run.expect("connected")
    (store,) = [each for each in lab.processes() if "store_process" in " ".join(each.cmdline())]
    store.rlimit(psutil.RLIMIT_NOFILE, (60, 60))
    gate.write_text("")
    assert run.finish() == 1
    verdict = Nodes([run]).diagnosis
    assert "the store has run out of file descriptors (its limit is 60)" in verdict
    assert "network" not in verdict.replace("DistNetworkError", "")
