"""Submits a job of two nodes, and prints its tasks' results. `stall` makes rank 1 stall."""

import subprocess
import sys
import threading
import time

import submitit


def train(stall):
    import torch
    import torch.distributed as dist

    submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
    dist.init_process_group("gloo")
    if stall and dist.get_rank() == 1:
        threading.Event().wait()  # stalls
    dist.all_reduce(total := torch.ones(1))
    return submitit.JobEnvironment().hostname, total.item()


executor = submitit.SlurmExecutor("logs", python="safelaunch --hang-timeout 20 --per-task")
executor.update_parameters(nodes=2, ntasks_per_node=1, use_srun=False, wckey="")
job = executor.submit(train, "stall" in sys.argv)
while subprocess.check_output(["squeue", "--noheader", "--jobs", job.job_id]):
    time.sleep(0.2)  # submitit would ask sacct, which needs a database
print(job.paths.stderr.read_text() if "stall" in sys.argv else job.results())
