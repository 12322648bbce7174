"""The threads that we have stopped waiting for, which an exit handler may yet wake."""

import contextlib
import io
import threading


class AbandonedThreads:
    def __init__(self) -> None:
        others = (each for each in threading.enumerate() if each is not threading.main_thread())
        self._sleeps = {each: _sleep_of(each) for each in others if not each.daemon}

    def join_the_woken(self) -> None:
        """The finalisation would end them in the middle of their work."""
        for thread, sleep in self._sleeps.items():
            if _sleep_of(thread) != sleep:
                thread.join()


def _sleep_of(thread: threading.Thread) -> list[bytes]:
    """The kernel's view, which changes before the thread has had a CPU or the GIL."""
    with (
        contextlib.suppress(OSError),
        io.FileIO(f"/proc/self/task/{thread.native_id}/status") as file,
    ):
        lines = file.readall().splitlines()
        return [line for line in lines if line.startswith((b"State", b"voluntary"))]
    return []
