"""We lack nothing that torchrun can be told: neither the installed one, nor minigpu's newer one."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from gpu_lab import HOME
from harness import CASES, ROOT, skip_outside_ci
from safelaunch.cli import grammar, parser, settings
from safelaunch.cli.options import flags
from safelaunch.torch_api import arguments

NOT_FOR_US = {
    "TORCH_ELASTIC_WORKER_IDENTICAL",  # docs/torchrun.md has the reason
    "TORCH_WORKER_SERVER_SOCKET",  # a rank's own torch reads it
    "TORCHELASTIC_ETCD_BINARY_PATH",  # for torch's tests
}
NO_OPTION = {
    "start_method",
    "rdzv_timeout",
    "metrics_cfg",
}  # torch moves the second to rdzv_configs


@pytest.fixture(scope="module", params=["installed", "newest"])
def surface(request):
    python = sys.executable if request.param == "installed" else HOME / "venv/bin/python"
    if request.param == "newest" and not (HOME / "installed").exists():
        skip_outside_ci("it needs the newest torch: run `scripts/minigpu setup` (5.5 GB)")
    return json.loads(subprocess.check_output([python, CASES / "torchruns_surface.py"]))


def test_we_lack_no_option(surface):
    ours = {
        name: flag.takes_value
        for flag in flags()
        for name in (*flag.spellings, flag.declared.short)
    }
    assert "--nnodes" in surface["takes_value"]
    assert {name: ours.get(name) for name in surface["takes_value"]} == surface["takes_value"]


def test_each_prefix_means_the_same(surface):
    theirs = {
        prefix: ["--" + field.replace("_", "-")] for prefix, field in surface["prefixes"].items()
    }
    ours = {prefix: list(grammar.normalise([prefix, "1"], flags())[0]) for prefix in theirs}
    assert theirs and ours == theirs


def test_we_lack_no_variable(surface):
    source = "".join(
        file.read_text() for each in ("launcher", "agent") for file in (ROOT / each).rglob("*.py")
    )
    known = {name for flag in flags() for name in flag.variables} | NOT_FOR_US
    assert {"PET_NNODES", "TORCHELASTIC_RUN_ID"} <= set(surface["variables"])
    assert [n for n in surface["variables"] if n not in known and f'"{n}"' not in source] == []


class Config:
    """A `LaunchConfig` that notes which of its fields are read."""

    def __init__(self, **values):
        logs = type("DefaultLogsSpecs", (SimpleNamespace,), {})
        specs = logs(root_log_dir="logs", _redirects=0, _tee=0, _local_ranks_filter=None)
        self.values = {"logs_specs": specs, "rdzv_configs": {}, "virtual_local_rank": False}
        self.values |= values
        self.read = set()

    def __getattr__(self, name):
        self.read.add(name)
        return self.values.get(name)


def test_we_lack_no_field_of_a_launch_config(surface):
    config = Config()
    arguments.for_config(config, places_nodes=False, recovers=False)
    assert set(surface["config"]) - config.read == NO_OPTION


@pytest.mark.parametrize(
    ("line", "variables", "barrier"),
    [
        ("--exit-barrier-timeout=2.5", {}, 2.5),
        ("--exit_barrier_timeout=0", {}, 0),
        ("--exit-barrier-timeout=7200", {}, 60),
        ("--exit-barrier-timeout=90 --barrier-timeout=600", {}, 90),
        ("--barrier-timeout=600", {}, 600),
        ("", {"TORCH_ELASTIC": "5"}, 5),
        ("", {"TORCH_ELASTIC": "5", "PET": "6"}, 6),
        ("--exit-barrier-timeout=7", {"TORCH_ELASTIC": "5", "PET": "6"}, 7),
    ],
)
def test_the_exit_barrier_timeout_only_shortens_the_barrier(monkeypatch, line, variables, barrier):
    for prefix, value in variables.items():
        monkeypatch.setenv(f"{prefix}_EXIT_BARRIER_TIMEOUT", value)
    assert settings.timeouts(parser.parse(line.split()), lambda: None).barrier == barrier


@pytest.mark.parametrize(("given", "barrier"), [(4.0, 4), (300.0, 600)], ids=["own", "default"])
def test_a_launch_configs_exit_barrier_timeout(given, barrier):
    words = arguments.for_config(Config(exit_barrier_timeout=given), True, False)
    options = parser.parse([*words, "--barrier-timeout=600"])
    assert settings.timeouts(options, lambda: None).barrier == barrier


def test_a_slow_node_keeps_the_store_beyond_the_exit_barrier_timeout(lab):
    """Under torchrun, the first node would leave, and take the store with it."""
    gate = lab.gate()
    script = lab.torch_script(f"""
        if rank == 1:
            open({str(gate)!r}).read()
            print("the store counts", dist.distributed_c10d._get_default_store().add("late", 7))
    """)
    job = lab.nodes("--exit-barrier-timeout=0.2", "--barrier-timeout=600", script)
    job[0].expect("rank 0 on .* left the barrier after 0.2 s")
    gate.write_text("")
    assert job.finish() == [0, 0] and "the store counts 7" in job.output
