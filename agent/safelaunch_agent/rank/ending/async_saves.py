"""Lets torch's `async_save` finish before the script's destroy.

Its thread needs the group for the last step, and its error would go to a future that nobody reads.
The job would then exit with 0 and an incomplete checkpoint.
"""

import _thread
import sys
import time

from safelaunch_agent.model.notices import Reminder
from safelaunch_agent.model.timeouts import POLL
from safelaunch_agent.rank import background
from safelaunch_agent.rank.evidence import live_frames

SAVER = "/torch/distributed/checkpoint/_async_"
POOL = "/concurrent/futures/thread.py"


def wait_for_all(rank: int) -> None:
    if "torch.distributed.checkpoint" not in sys.modules or not _some_thread_is_in(POOL):
        return
    reminder = Reminder(time.monotonic())
    time.sleep(POLL)  # a thread that has only just started has yet to take its work
    while _some_thread_is_in(SAVER):
        if reminder.due(time.monotonic()):
            background.warn(rank, "its destroy_process_group() waits for an async_save")
        time.sleep(POLL)


def _some_thread_is_in(file: str) -> bool:
    try:
        frames = live_frames.frames()
    except Exception:  # an audit hook has refused
        return False
    others = (top for ident, top in frames.items() if ident != _thread.get_ident())
    return any(
        file in f.f_code.co_filename for top in others for f in live_frames.outwards_from(top)
    )
