"""Our stand-ins do not show in a script's errors."""

import sys

import pytest


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a re-raise adds its frame again")
def test_a_failed_rendezvous_has_none_of_our_frames(lab):
    script = lab.script("""
        import os, torch.distributed as dist
        del os.environ["MASTER_ADDR"]
        dist.init_process_group("gloo")
    """)
    run = lab.launch(script)
    assert run.finish() == 1
    assert "in _env_rendezvous_handler" in run.output and "safelaunch_agent" not in run.output
