"""Which files in /dev/shm are a rank's."""

import sys
import uuid
from pathlib import Path

import pytest

from safelaunch_agent.probes.shared_memory import SharedMemoryWatch

HOLD = {
    "open": "file = open(path, 'w+b')",
    "mapped": "file = open(path, 'w+b'); file.truncate(9); view = mmap.mmap(file.fileno(), 0)",
    "in a folder": "os.mkdir(path); file = open(f'{path}/shard', 'w')",
    "in a child": "os.fork() and (os.wait(), os._exit(0)); file = open(path, 'w')",
}


@pytest.mark.parametrize("hold", HOLD.values(), ids=HOLD)
def test_of_two_new_files_only_the_one_that_the_rank_has_used_is_left_by_it(lab, hold):
    script = lab.script(f"""
        import mmap, os, sys
        path = sys.argv[1]
        {hold}
        print("holds", flush=True); open("gate").read(); os._exit(0)
    """)
    gate, watch = lab.gate(), SharedMemoryWatch()
    own, others = (Path("/dev/shm", f"test{uuid.uuid4().hex}") for _ in range(2))
    try:
        others.write_text("another job's")
        rank = lab.command(sys.executable, script, own)
        rank.expect("holds")
        watch.claim(watch.take_unclaimed(), [rank.process.pid])
        assert watch.find_left([rank.process.pid]) == ()
        gate.write_text("")
        rank.finish()
        assert [each.name for each in watch.find_left([rank.process.pid])] == [own.name]
    finally:
        lab.command("rm", "-r", own, others).finish()
