import shutil
import sys
from pathlib import Path

from safelaunch_agent.probes.shared_memory import SharedMemoryWatch


def test_a_batch_on_its_way_in_another_job_is_left_only_once_that_job_is_dead(lab):
    """No process has it open between a loader's worker and its reader."""
    neighbour = lab.script("""
        import time, torch, torch.multiprocessing
        from multiprocessing.reduction import ForkingPickler
        torch.multiprocessing.set_sharing_strategy("file_system")
        batch = torch.ones(1 << 18)
        on_its_way = ForkingPickler.dumps(batch)
        name = batch.untyped_storage()._share_filename_cpu_()[1].decode()
        del batch
        print("sent", name.lstrip("/"), flush=True)
        time.sleep(600)
    """)
    watch = SharedMemoryWatch()
    run = lab.command(sys.executable, neighbour)
    (name,) = run.expect(r"sent (\S+)\n")
    try:
        while_alive = [each.name for each in watch.find_left()]
        for process in lab.processes():  # the manager first, or it would remove the file
            if process.pid != run.process.pid:
                process.kill()
        run.process.kill()
        run.finish()
        once_dead = [each.name for each in watch.find_left()]
    finally:
        Path("/dev/shm", name).unlink()
        for folder in lab.temp.glob("torch-shm-dir-*"):
            shutil.rmtree(folder)
    assert name not in while_alive and name in once_dead
