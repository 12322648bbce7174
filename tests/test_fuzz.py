"""Seeded nonsense for our own decoders and parsers: each may refuse it, and none may crash."""

import contextlib
import json
import random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import CASES
from safelaunch.cli import grammar, log_settings, options, rendezvous
from safelaunch.ctl import report_view
from safelaunch.ctl.client import ControlError
from safelaunch_agent.model import hostlist
from safelaunch_agent.model.gpus import Gpu
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.messages import NodeStatus, RankEnd, Upward
from safelaunch_agent.model.rank_snapshot import Activity, RankSnapshot
from safelaunch_agent.model.stacks import Frame, Stacks, ThreadStack
from safelaunch_agent.model.waits import Wait, WaitKind
from safelaunch_agent.probes import dump_formats
from simulated_job import SimulatedJob

FLAGS = options.flags()
nonsense = st.text("-=:,[]%$ 019anrt\n\0²", max_size=8)


@settings(max_examples=1000, deadline=None, derandomize=True)
@given(nonsense, nonsense)
def test_parsers(text, more):
    for parse in (
        lambda: grammar.normalise([text, more], FLAGS),
        lambda: rendezvous.Size.parse(text, 2),
        lambda: rendezvous.parse_endpoint(text, None),
        lambda: rendezvous.RendezvousConf.parse(f"timeout={text}").join_timeout("static"),
        lambda: log_settings.stream_masks("--tee", text, 2),
    ):
        with contextlib.suppress(LaunchError):
            assert parse() is not None
    with contextlib.suppress(ValueError):
        assert isinstance(hostlist.expand(text), list)
    assert dump_formats.read_faulthandler(text) == dump_formats.read_py_spy(text.encode(), 1) == ()


def test_a_damaged_status_is_dropped_or_survived():
    """Without a secret anybody may send one. It may end the job, but never crash the head."""
    chance, decoded = random.Random(0), 0
    wait = Wait(WaitKind.COLLECTIVE, "all_reduce", "g", "g", ((0, 2, 1),), 3, 3, timeout=1.0)
    for _ in range(4000):
        job = SimulatedJob(hang=2, shutdown=1)
        status = NodeStatus(
            job.nodes[1].info,
            serial=99,
            attempt=0,
            incidents=(Incident(Cause.LOST_PEER, "h", "x", rank=1),) * chance.randrange(2),
            still_ranks=(
                RankSnapshot(
                    1, Activity.IDLE, waits=(wait,), in_wait=True, group_rank=1, timed_out=True
                ),
            ),
            stacks=(Stacks((1,), (ThreadStack("t", (Frame("f", 1, "g"),)),)),),
            ends=(RankEnd(1, 1, "how", {"exited": 1.0}),),
            gpus=(Gpu(0, "0:1", xids=(79,), ranks=(1,)),),
            signals={10: 1},
        )
        data = bytearray(msgspec.msgpack.encode(status))
        for _ in range(chance.randint(1, 2)):
            data[chance.randrange(len(data))] = chance.choice(
                [0, 1, 0x7F, 0xFF, 0x90, 0xC0, chance.randrange(256)]
            )
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            job.handle(msgspec.msgpack.decode(data, type=Upward))
            decoded += 1
            job.wait(4)
    assert decoded > 200


REPORT = (CASES / "report-format-1.json").read_text()
ODD_VALUES = [None, -1, 10**400, 1e308, float("nan"), "", "\ud800", [], {}, [[]], True]


def test_a_damaged_report_is_shown_or_refused(tmp_path):
    chance, path, shown = random.Random(0), tmp_path / "report.json", 0
    for _ in range(1500):
        report = parent = json.loads(REPORT)
        while True:
            key = chance.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if not (isinstance(parent[key], dict | list) and parent[key] and chance.random() < 0.9):
                break
            parent = parent[key]
        parent[key] = chance.choice(ODD_VALUES)
        path.write_text(json.dumps(report)[: chance.choice([None] * 9 + [100])])
        with contextlib.suppress(ControlError):
            loaded = report_view.load(path)
            shown += bool(report_view.describe(loaded) and report_view.trace(loaded))
    assert shown > 100


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_an_editor_has_saved(tmp_path, encoding):
    (path := tmp_path / "report.json").write_text(REPORT, encoding, newline="\r\n")
    assert report_view.load(path) == report_view.load(CASES / "report-format-1.json")
