"""What each release's scontrol has really printed. `scripts/record-slurm-answers` records it."""

import math
import re
import signal
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safelaunch_agent.model.slurm_states import NodeState, NodesWanted, QueueState
from safelaunch_agent.slurm import answers, config
from safelaunch_agent.slurm.answers import NoAnswer, NoSuchNodes, SlurmError

RECORDED = Path(__file__).with_name("answers")
JOBS_FIELDS = [name for name, each in vars(answers.ShownJob).items() if isinstance(each, property)]


@pytest.fixture(params=sorted(each.name for each in RECORDED.iterdir()))
def said(request):
    return lambda name: (RECORDED / request.param / f"{name}.txt").read_text()


def job(text):
    return answers.jobs(text)[0]


def readable(text):
    found = {}
    for name in JOBS_FIELDS:
        try:
            found[name] = getattr(job(text), name)
        except SlurmError:
            continue
    return found


def test_a_running_job_whose_name_and_comment_look_like_fields(said):
    found = job(said("running"))
    assert (found.plain_id, found.state, found.requeues) == ("1", QueueState.RUNNING, 0)
    assert found.nodes == ["node01", "node02"]
    assert found.nodes_wanted(allocated=2) == NodesWanted(2, excluded=("node03",))
    assert (found.batch_host, found.may_requeue) == ("node01", True)
    assert found.submitted <= found.started == found.time_limit_end - 3600
    assert (found.script_signal, found.shrunk, found.preemption_grace) == (0, None, None)


def test_other_jobs(said):
    requeued, task, shell = (job(said(each)) for each in ("requeued", "array-task", "salloc"))
    assert requeued.requeues == 1 and requeued.state is not QueueState.RUNNING
    assert (task.state, task.may_requeue) == (QueueState.RUNNING, False)
    assert (shell.batch_host, shell.may_requeue, shell.time_limit_end) == ("", False, math.inf)
    assert job(said("preempted")).preemption_grace == 600


def test_the_grace_of_a_job_without_a_time_limit_does_not_show(said):
    text = re.sub(r"EndTime=\d+", "EndTime=Unknown", said("preempted"))
    assert job(text).preemption_grace == math.inf


def test_a_batch_flag_that_slurms_own_requeues_have_raised(said):
    found = job(said("running").replace("BatchFlag=1", "BatchFlag=3"))
    assert (found.batch_host, found.may_requeue) == ("node01", True)


def test_a_job_whose_batch_host_was_set_down(said):
    found = job(said("batch-host-down"))
    assert found.batch_host == "node01" and "node01" not in found.nodes and found.shrunk
    assert found.nodes_wanted(allocated=3).count == 3
    # 26.05 lets the script run on.
    ends = (QueueState.ENDING, signal.SIGKILL), (QueueState.RUNNING, 0)
    assert (found.state, found.script_signal) in ends


def test_gpus(said):
    assert job(said("gpus")).fewest_gpus == 1
    assert [each.fewest_gpus for each in answers.jobs(said("heterogeneous"))] == [2, 1]


def test_what_a_job_needs_of_its_nodes(said):
    needs = job(said("demanding")).needs(allocated=2)
    assert {"--time=01:00:00", "--constraint=fast", "--mem=2G", "--gres=gpu:2"} < set(needs.options)
    assert (needs.tasks_per_node, needs.cpus_per_task, needs.gpus) == (2, 3, "")
    assert job(said("demanding")).nodes_wanted(allocated=2).named == ("node02",)
    assert answers.gpus_in(job(said("running")).needs(allocated=2).gpus) == "3"
    assert type(answers.error_from("sbatch", said("no-such-nodes"))) is NoSuchNodes


@pytest.mark.parametrize(
    ("tres", "gpus"),
    [("cpu=4,gres/gpu:a100=2", "a100:2"), ("gres:gpu:2080ti:1", "2080ti:1"), ("cpu:4", "")],
)
def test_gpus_in_each_notation(tres, gpus):
    assert answers.gpus_in(tres) == gpus


@pytest.mark.parametrize(
    ("heading", "default", "partitions"),
    [
        ("#SBATCH -N2 -p a,main # or b\n", "", "a,main"),
        ("#SBATCH -pmain,a\n#SBATCH --partition='main,b'\n", "", "main,b"),
        ("#SBATCH -p a,main\n", "main,c", "main,c"),
        ("#SBATCH -p a,b\n", "", "main"),  # the command line has overruled it
        ("date\n#SBATCH -p a,main\n", "", "main"),
    ],
)
def test_the_partitions_that_a_running_job_was_submitted_to(said, heading, default, partitions):
    assert job(said("running")).partitions(f"#!/bin/sh\n{heading}", default) == partitions


def test_nodes(said):
    found = answers.nodes(said("nodes"))
    assert [(each.name, each.address, each.state, each.reason) for each in found[:2]] == [
        ("node01", "10.77.0.1", NodeState.DOWN, "no power"),
        ("node02", "10.77.0.2", NodeState.DRAINING, "a bad fan"),
    ]
    assert [each.is_silent for each in found] == [False, False, True]


def test_steps(said):
    found = {each.id: (each.name, each.nodes) for each in answers.steps(said("steps"))}
    assert found == {"1.batch": ("batch", ["node01"]), "1.0": ("agents", ["node01", "node02"])}
    assert answers.steps(said("no-steps")) == []


def test_settings(said):
    names = "KillWait", "TaskPlugin", "PreemptType", "NoSuch"
    found = [answers.setting(said("config"), name) for name in names]
    assert found == ["10", "task/affinity", "preempt/partition_prio", None]


def test_the_release(said, request):
    assert "{}.{:02}".format(*answers.release(said("config"))) == request.node.callspec.id


def test_only_a_controller_that_is_away_is_worth_asking_again(said):
    assert type(answers.error_from("scontrol", said("no-controller"))) is NoAnswer
    assert type(answers.error_from("scontrol", said("unknown-job"))) is SlurmError


@pytest.mark.parametrize(
    ("field", "lost"),
    [("ExitCode", {"script_signal"}), ("Restarts", {"requeues"}), ("JobState", {"state"})],
)
def test_a_field_in_a_new_form_costs_only_what_needs_it(said, field, lost):
    text = said("running")
    before, after = readable(text), readable(re.sub(rf" {field}=\S+", f" {field}=new", text))
    assert after == {name: value for name, value in before.items() if name not in lost}


@settings(derandomize=True)
@given(st.data())
def test_any_damage_is_a_slurm_error_at_worst(data):
    text = data.draw(st.sampled_from(sorted(RECORDED.glob("*/running.txt")))).read_text()
    start = data.draw(st.integers(0, len(text)))
    damaged = text[:start] + data.draw(st.text()) + text[start + data.draw(st.integers(0, 99)) :]
    assert readable(damaged).keys() <= readable(text).keys()


@pytest.fixture
def slurm_conf(tmp_path, monkeypatch):
    """With no scontrol to ask."""
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.setenv("SLURM_CLUSTER_NAME", "mini")
    config._read.cache_clear()
    yield lambda name, text: (tmp_path / name).write_text(text)
    config._read.cache_clear()


def test_the_configuration_is_read_through_its_includes(slurm_conf, tmp_path):
    slurm_conf("slurm.conf", f"KillWait=5\ninclude %c.conf # ours\nInclude {tmp_path}/n*.conf\n")
    slurm_conf("mini.conf", "killwait = 60\n#TaskPlugin=task/affinity\nPreemptType=preempt/qos")
    slurm_conf("nodes.conf", "NodeName=a[1-2] CPUs=8 \\\n NodeAddr=10.0.0.[5-6]\nNodeName=b\n")
    assert (config.grace_after_term(), config.binds_cpus(), config.preempts()) == (58, False, True)
    assert (config.address_of("a2"), config.address_of("b")) == ("10.0.0.6", None)


def test_the_gpus_files_are_those_that_gres_conf_names_or_the_usual_ones(slurm_conf):
    slurm_conf("gres.conf", "Name=gpu File=/dev/accel[0-3,5] Cores=0\nName=gpu File=/dev/x86/gpu12")
    assert config.gpu_file_stems() == ["/dev/accel", "/dev/x86/gpu", *config.DETECTED_GPUS]
