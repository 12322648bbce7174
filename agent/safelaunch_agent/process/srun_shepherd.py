"""Keeps srun's shepherd from cancelling the step while the batch host goes down.

The shepherd is a fork of srun that has SLURM kill the step as soon as srun dies. SLURM kills a
batch script's processes one by one, so the shepherd can get that request out. The agents on the
other nodes then die before one of them has had the job requeued. So the shepherd is stopped, and
is continued only 2 s after srun's death or ours. If all are being killed, that never happens.
"""

import contextlib
import os
import signal
import subprocess

import psutil

# A process of its own, since it must also act if we alone are killed.
WAKER = 'read -r _; sleep 2; kill -CONT "$@"'


class HeldShepherd:
    def __init__(self, srun_pid: int) -> None:
        self._shepherds = _find(srun_pid)
        self._waker = subprocess.Popen(
            ["/bin/sh", "-c", WAKER, "sh", *(str(each.pid) for each in self._shepherds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.wakers_pid = self._waker.pid
        self._send(signal.SIGSTOP)

    def release_soon(self) -> None:
        assert self._waker.stdin
        self._waker.stdin.close()

    def release(self) -> None:
        self._send(signal.SIGCONT)
        if self._waker.returncode is None:
            os.killpg(self._waker.pid, signal.SIGKILL)
            self._waker.wait()
            self.release_soon()

    def _send(self, number: int) -> None:
        for each in self._shepherds:
            with contextlib.suppress(psutil.Error):
                each.send_signal(number)


def _find(srun_pid: int) -> list[psutil.Process]:
    """A site's `srun` may be a script around the real one."""
    with contextlib.suppress(psutil.Error):
        below = psutil.Process(srun_pid).children(recursive=True)
        return [each for each in below if _is_srun(each) and _is_srun(psutil.Process(each.ppid()))]
    return []


def _is_srun(process: psutil.Process) -> bool:
    return os.path.basename(process.exe()) == "srun"
