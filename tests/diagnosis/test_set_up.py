"""The judgement of a job's set-up, as a table."""

import random

import pytest
from msgspec.structs import replace

from safelaunch_agent.diagnosis.set_up import bandwidth, verdicts
from safelaunch_agent.diagnosis.set_up.judgement import judge
from safelaunch_agent.diagnosis.set_up.wording import WORDS, in_full
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.messages import NodeInfo, NodeStatus, RankEnd
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.set_up import (
    CheckedFacts,
    FlawKind,
    Holding,
    Interface,
    LinkTrouble,
    NodeFacts,
    Port,
)

PORTS = Port("mlx5_0", 1, rate=400), Port("mlx5_1", 1, rate=400), Port("mlx5_10", 1, "DOWN")
VERSIONS = {"Python": "3.12.3", "torch": "2.13.0", "GPU driver": "570.86"}
FIT = CheckedFacts(8, 8, 2**30, 1024, checkpoint_dir="/ckpt", witnesses=(0, 1, 2))
GLOO, NCCL, HCA = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_IB_HCA"


def node(n, **changes):
    interfaces = (
        Interface("lo", ("127.0.0.1",)),
        Interface("docker0", ("172.17.0.1",)),
        Interface("eth0", (f"10.0.0.{n}",)),
        Interface("eth1", (f"10.1.0.{n}",), is_running=False),
    )
    way = (f"10.0.0.{n}", "10.0.0.0") if n else (None, None)
    facts = NodeFacts(
        *(f"n{n}", 8, f"net{n}", *way, "train.py", "digest", VERSIONS, 8, ("10de:2330",), 64, 64),
        holding=Holding(64, 8),
        interfaces=interfaces,
        ports=PORTS,
    )
    return replace(facts, **changes)


def said(nodes, checked=()):
    return [in_full(each) for each in judge(nodes, checked)]


def with_port(**changes):
    return {"ports": (PORTS[0], replace(PORTS[1], **changes), PORTS[2])}


@pytest.mark.parametrize("odd", [0, 2])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"script_digest": "old"}, "has another train.py than the others; copy"),
        ({"versions": VERSIONS | {"torch": "2.4.1"}}, "has torch 2.4.1, and others 2.13.0"),
        ({"versions": VERSIONS | {"GPU driver": "535"}}, "has GPU driver 535, and others 570.86"),
        ({"gpus": 7}, "has 7 GPU(s), and others 8"),
        ({"gpu_kinds": ("10de:20b2",)}, "has GPUs of the kind 10de:20b2"),
        (
            {"variables": {"NCCL_ALGO": "Ring"}},
            "has NCCL_ALGO=Ring, but the others have no NCCL_ALGO",
        ),
        (
            {"variables": {"NCCL_TOKEN": "#1a2b"}},
            "has NCCL_TOKEN set, but the others have no NCCL_TOKEN",
        ),
        ({"variables": {GLOO: "ib0"}}, f"has no interface for {GLOO}=ib0; export {GLOO}=eth0"),
        ({"tmpdir_length": 76}, "has a TMPDIR of 76 bytes"),
        ({"cpus": 2, "holding": Holding(2, 8)}, "has 2 CPU(s) for 8 ranks; add `#SBATCH --cpus"),
        ({"cpus": 1}, "has 8 ranks bound to 1 CPU(s), though the job holds more; start"),
        ({"gpus": 9, "holding": Holding(64, 9)}, "has 9 GPUs for 8 rank(s)"),
        (with_port(state="INIT"), "has port mlx5_1:1 INIT, which is active on the others"),
        (with_port(rate=100), "has port mlx5_1:1 at 100 Gb/s, and others at 400"),
        ({"ports": PORTS[:1]}, "has no port mlx5_1:1"),
        ({"memlock": 2**16}, "can lock only 64 KiB of memory"),
        ({"has_verbs": False, "memlock": 2**16}, "has InfiniBand but no /dev/infiniband"),
    ],
)
def test_the_odd_node_is_named_once_even_if_it_is_the_head(change, words, odd):
    (line,) = said([node(n, **change if n == odd else {}) for n in range(3)])
    assert line.startswith(f"n{odd} {words}") and "; " in line


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        (GLOO, "eth0", None),
        (GLOO, "eth0,eth0,", None),
        (GLOO, "e", None),
        (GLOO, "eth", f"have no interface for {GLOO}=eth;"),
        (GLOO, "^lo", f"have no interface for {GLOO}=^lo;"),
        (GLOO, "eth0,ib0", f"have no interface for {GLOO}=ib0;"),
        (GLOO, "lo", "cannot be reached on lo (127.0.0.1)"),
        (GLOO, "docker0", "cannot be reached on docker0 (172.17.0.1)"),
        (GLOO, "eth1", "have eth1 down"),
        (NCCL, "ib,eth", None),
        (NCCL, "^lo,docker", None),
        (NCCL, "=eth1,eth0", None),
        (NCCL, "=eth", f"have no interface for {NCCL}==eth; export {NCCL}=eth0"),
        (NCCL, "^docker0", "cannot be reached on lo"),
        (NCCL, "^=lo,docker", "cannot be reached on docker0"),
        (NCCL, "eth1", "have eth1 down"),
        (HCA, "mlx5,mlx4", None),
        (HCA, "=mlx5_0:1,mlx5_1:1:0", None),
        (HCA, "^mlx5_1", None),
        (HCA, "^mlx5", "have no active port for ^mlx5"),
        (HCA, "mlx5_0:2", "have no active port for mlx5_0:2"),
        (HCA, "=mlx5_10", "choose among mlx5_0,mlx5_1"),
        (HCA, "mlx5_0,mlx5_4", "have no active port for mlx5_4"),
    ],
)
def test_each_library_reads_its_list_in_its_own_way(variable, value, words):
    lines = said([node(n, variables={variable: value}) for n in range(2)])
    assert len(lines) == bool(words)
    assert not words or (lines[0].startswith("n0, n1 ") and words in lines[0])


ETHERNET = tuple(replace(each, is_infiniband=False) for each in PORTS)
HEALTHY = {
    "alike": lambda n: {},
    "roles": lambda n: {"script": f"role{n}.py", "script_digest": str(n)},
    "each its own file": lambda n: {"variables": {"NCCL_DEBUG_FILE": f"#{n}"}},
    "loopback on one machine": lambda n: {"network": "one", "variables": {GLOO: "lo", NCCL: "lo"}},
    "a wrapper hides the version": lambda n: {"versions": VERSIONS if n else {}},
    "a small machine": lambda n: {"cpus": 2, "machines_cpus": 2},
    "outside SLURM": lambda n: {"cpus": 2, "holding": None},
    "an Ethernet card": lambda n: {"ports": ETHERNET, "has_verbs": False},
    "no GPUs": lambda n: {"gpus": 0, "memlock": 1},
    "RDMA is off": lambda n: {"variables": {"NCCL_IB_DISABLE": "1", HCA: "x"}, "memlock": 1},
    "other names": lambda n: {"ports": (Port(f"ibp{n}s0", 1),)},
    "other cabling": lambda n: {
        "ports": tuple(Port(f"mlx5_{i}", 1, "DOWN" if i == bool(n) else "ACTIVE") for i in (0, 1))
    },
    "an unused port is down": lambda n: (
        {"variables": {HCA: "=mlx5_0"}} | (with_port(state="DOWN") if n == 1 else {})
    ),
    "one has a cable more": lambda n: {"ports": (*PORTS, Port("mlx5_2", 1))[: 4 - bool(n)]},
}


@pytest.mark.parametrize("job", HEALTHY)
def test_a_healthy_job_has_no_flaw(job):
    assert said([node(n, **HEALTHY[job](n)) for n in range(3)], [FIT] * 3) == []


def test_a_large_job_gets_one_short_line():
    (line,) = said([node(n, tmpdir_length=99) for n in range(4096)])
    assert line.startswith("n0, n1, n2, n3 and 4092 more have a TMPDIR")


def test_a_nodes_words_stay_text():
    (line,) = said([node(0), node(1, host="a\n{b}", variables={"NCCL_ALGO": "{0}\x1b"})])
    assert line.isprintable() and "{b}" in line and "{0}" in line


def test_every_kind_has_words():
    assert set(WORDS) == set(FlawKind)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"gpus": 7}, "has 7 GPU(s) for 8 rank(s)"),
        ({"gpus": 0}, "has 0 GPU(s)"),
        ({"shm_free": 64 * 2**20}, "64 MiB free in /dev/shm"),
        ({"descriptors": 256}, "allows 256 open files"),
        ({"unreachable": "at 127.0.1.1"}, "cannot be reached at 127.0.1.1"),
        ({"unwritable": "Read-only file system"}, "cannot write to /ckpt (Read-only"),
        ({"witnesses": (0,)}, "sees another /ckpt than the others"),
    ],
)
def test_what_only_a_check_holds_against_a_node(change, words):
    (flaw,) = judge([node(n) for n in range(3)], [replace(FIT, **change), FIT, FIT])
    assert flaw.nodes == (0,) and flaw.fails_check and words in in_full(flaw)


def test_a_cluster_without_gpus_passes_the_check():
    assert judge([node(0), node(1)], [replace(FIT, gpus=0)] * 2) == []


HANG = Incident(Cause.HANG, "n0", "they called different collectives")
NO_ADDRESS = "[gloo/device.cc] Unable to find address for: ib0"
GLOOS = Incident(Cause.RANK_FAILED, "n1", NO_ADDRESS, rank=9, message=NO_ADDRESS)
KILLED = Incident(Cause.RANK_FAILED, "n0", "was killed", details=("last seen at on_nccl.py:3",))
OWN = Incident(Cause.RANK_FAILED, "n0", "KeyError: 'loss'", rank=0)


@pytest.mark.parametrize(
    ("change", "cause", "words"),
    [
        ({"script_digest": "old"}, HANG, "it may be because n1 has another train.py"),
        ({"script_digest": "old"}, OWN, "it may be because n1 has another train.py"),
        ({"script_digest": "old"}, replace(OWN, cause=Cause.NODE_LOST), None),
        (with_port(state="DOWN"), HANG, "it may be because n1 has port mlx5_1:1 DOWN"),
        (with_port(state="DOWN"), OWN, None),
        ({"cpus": 1}, HANG, None),
        ({"variables": {GLOO: "ib0"}}, GLOOS, f"try: export {GLOO}=eth0"),
    ],
)
def test_a_verdict_repeats_what_may_explain_it(change, cause, words):
    explained = verdicts.add_to(cause, judge([node(0), node(1, **change)]), [], checking=False)
    assert words in explained.in_full() if words else explained == cause


@pytest.mark.parametrize(
    ("trouble", "cause", "words", "is_blamed"),
    [
        ({"is_down": True, "went_down": 1, "went_down_at": 5}, HANG, "of n0 is down", True),
        ({"went_down": 2, "went_down_at": 101}, HANG, "went down 2 times", True),
        ({"went_down": 2, "went_down_at": 50}, HANG, None, False),
        ({"errors": 900, "errors_at": 110}, HANG, "has counted 900 errors", False),
        ({"errors": 2, "errors_at": 110}, HANG, None, False),
        ({"is_down": True, "went_down": 1, "went_down_at": 101}, OWN, None, False),
        ({"is_down": True, "went_down": 1, "went_down_at": 101}, KILLED, None, False),
        ({"is_down": True, "went_down": 1, "went_down_at": 101}, GLOOS, "is down", True),
    ],
)
def test_a_link_counts_only_if_the_ranks_have_not_trained_on(trouble, cause, words, is_blamed):
    ends = (RankEnd(0, 1, "", {}, last_progress=100.0),)
    status = NodeStatus(NodeInfo("id", "job", "n0", 2, 2, 1), clock=200.0, ends=ends)
    facts = node(0, troubles=(LinkTrouble("mlx5_0:1", **trouble),))
    snapshot = NodeSnapshot("n0", range(1), status, 0.0, facts)
    explained = verdicts.add_to(cause, [], [snapshot], checking=False)
    assert words in explained.in_full() if words else explained == cause
    assert bool(verdicts.find_broken_link(snapshot, cause)) == is_blamed


@pytest.mark.parametrize(
    ("message", "is_backends"),
    [
        ("RuntimeError: [enforce fail at /pytorch/third_party/gloo/gloo/allreduce.cc:98] x", True),
        ("RuntimeError: Gloo connectFullMesh failed with timeout", True),
        ("RuntimeError: ProcessGroupGloo::allgather: invalid tensor size at index 0", True),
        ("was killed by SIGABRT: terminate called after throwing 'gloo::IoException'", True),
        ("torch.distributed.DistBackendError: the communicator has gone", True),
        ("RuntimeError: NCCL Error 3: internal error", True),
        ("was killed by SIGABRT: ncclInternalError: Internal check failed.", True),
        ("was killed by SIGABRT: nccl hit async error: internal error", True),
        ("FileNotFoundError: [Errno 2] No such file or directory: '/runs/nccl/1.pt'", False),
        ("ValueError: bad batch\nit began with KeyError: 3 at /home/u/gloo/train.py:7", False),
        ("KeyError: 'nccl'", False),
        ("KeyError: 'NCCL_SOCKET_IFNAME'", False),
        ("NameError: name 'igloo' is not defined", False),
    ],
)
def test_a_backends_name_does_not_make_an_error_the_backends(message, is_backends):
    cause = Incident(Cause.RANK_FAILED, "n0", message, rank=0, message=message)
    assert verdicts.is_about_network(cause) == is_backends


def measure(speeds, noise):
    rounds = []
    while pairs := bandwidth.next_pairs(len(speeds), rounds):
        assert len({n for pair in pairs for n in pair}) == 2 * len(pairs)
        rounds.append({(a, b): min(speeds[a], speeds[b]) * noise() for a, b in pairs})
    return bandwidth.find_slow(len(speeds), rounds), len(rounds)


@pytest.mark.parametrize("size", [3, 4, 5, 8, 9, 64, 1001])
def test_slow_nodes_are_told_from_their_partners(size):
    chance = random.Random(size)
    for _ in range(3 if size > 100 else 100):
        slow = sorted(chance.sample(range(size), chance.randint(1, max(size // 4, 1))))
        speeds = [0.7 if n in slow else 1 for n in range(size)]
        found, rounds = measure(speeds, lambda: chance.uniform(0.97, 1))
        assert found == slow and rounds <= 25


@pytest.mark.parametrize("size", [2, 4, 8, 64, 4096])
def test_healthy_nodes_take_two_rounds(size):
    assert measure([1] * size, lambda: 1) == ([], min(size - 1, 2))


def test_a_busy_moment_blames_nobody():
    chance = random.Random(0)

    def noise():
        return chance.uniform(0.3, 0.8) if chance.random() < 0.15 else chance.uniform(0.95, 1)

    assert [measure([1] * 8, noise)[0] for _ in range(300)] == [[]] * 300


def test_nodes_that_hold_each_other_up_are_cleared_alone():
    rounds = []
    while pairs := bandwidth.next_pairs(8, rounds):
        rounds.append({pair: 0.6 if min(pair) < 2 and pairs[1:] else 1.0 for pair in pairs})
    assert min(bandwidth.best_figures(8, rounds[:2])) == 0.6
    assert bandwidth.find_slow(8, rounds) == []


def test_a_network_that_has_become_slow_for_all_blames_nobody():
    rounds = [{(0, 1): 0.6, (2, 3): 1.0}, {(0, 3): 0.6, (1, 2): 1.0}]
    while pairs := bandwidth.next_pairs(4, rounds):
        rounds.append(dict.fromkeys(pairs, 0.6))
    assert bandwidth.find_slow(4, rounds) == []
