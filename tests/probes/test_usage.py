import os
import sys
from dataclasses import replace

import psutil
import pytest

from harness import without_torch
from safelaunch_agent.diagnosis.ranks.work import did_work
from safelaunch_agent.probes import usage


@without_torch
@pytest.mark.parametrize(("loop", "works"), [("pass", True), ("os.read(0, 1)", False)])
def test_a_process_that_gets_no_cpu_works_if_it_wants_one(lab, loop, works):
    source, sink = os.pipe()
    script = f"import os\nprint('ready', flush=True)\nwhile True: {loop}"
    run = lab.command(sys.executable, "-c", script, stdin=source)
    run.expect("ready")
    process = psutil.Process(run.process.pid)
    while not works and process.status() != psutil.STATUS_SLEEPING:
        os.sched_yield()
    before, after = usage.measure([process]), usage.measure([process])
    process.kill()
    run.finish()
    os.close(source)
    os.close(sink)
    assert did_work(before, replace(after, cpu_seconds=before.cpu_seconds)) == works
