"""`--wrap` and `elastic_launch` across nodes."""

from recovering import HEADING, finish, on_four_nodes, places

from harness import CASES


def test_the_tool_runs_on_each_node(slurm):
    meeting = "--nnodes 2 --master-addr node01"  # and no node rank, which the step gives
    script = "--no-python sh -c 'test $RANK = 0 && exec sleep 600; exit 3'"
    run = slurm.sbatch(f"srun safelaunch --wrap torchrun {meeting} {script}", "-N2")
    assert run.finish() == 1
    assert run.output.count("errors.ChildFailedError") == 2
    assert len(run.expect(r"traceback : rank 1 on node02: exited with code 3")) == 2


@on_four_nodes
def test_recovery_beneath_a_tool(slurm):
    slurm.lab.env["TMPDIR"] = "/dev/shm"
    tool = f"torchrun --nnodes 2 --master-addr nowhere {CASES / 'recovering_job.py'} ''"
    run = slurm.sbatch(f"{HEADING}\nexec safelaunch --recover --wrap {tool}", "-N3")
    assert places(run, 2) == {0: "node01", 1: "node02"}
    slurm.set_state("node02", "drain")
    assert places(run, 4) == {0: "node01", 1: "node03"}
    assert finish(slurm, run) == 0


def test_one_call_in_the_batch_script_gets_the_values_of_all_nodes(slurm):
    script = slurm.lab.script("""
        import socket, safelaunch
        from torch.distributed.launcher.api import LaunchConfig
        config = LaunchConfig(1, 1, 1, start_method="fork")
        print(safelaunch.elastic_launch(config, socket.gethostname, options=["--nnodes=auto"])())
    """)
    run = slurm.sbatch(f"python {script}", "-N2")
    assert run.finish() == 0
    assert run.lines[1:] == ["{0: 'node01', 1: 'node02'}"]
