"""Our command line against the installed torchrun's."""

import contextlib
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import CASES
from safelaunch.cli import grammar, log_settings, parser
from safelaunch.cli.options import Options, flags
from safelaunch_agent.model.launch_error import LaunchError

# Options that we leave unset where torchrun fills in a default, to tell that none was given.
FILLED_IN_LATER = {
    "nnodes": "1:1",
    "master_port": 29500,
    "node_rank": 0,
    "master_addr": "127.0.0.1",
    "log_line_prefix_template": "",
}


def torchrun_parser():
    from torch.distributed.run import get_args_parser

    return get_args_parser()


@pytest.fixture(scope="module")
def torchrun():
    return torchrun_parser()


def flags_of(torchrun):
    skipped = ("help", "print_completion")
    return [each for each in torchrun._actions if each.option_strings and each.dest not in skipped]


def assert_same(ours, theirs):
    assert ours.command == [theirs.training_script, *theirs.training_script_args]
    for name, expected in vars(theirs).items():
        if name.startswith("training_script"):
            continue
        value = getattr(ours, name)
        if name.startswith("duplicate_"):
            value = list(log_settings.substrings(value))
        elif value is None and expected is not None:
            value = FILLED_IN_LATER[name]
        assert value == expected, name


def values_for(action):
    if action.choices:
        return st.sampled_from(list(action.choices))
    if action.type in (int, float):
        return st.sampled_from(["0", "3", "-1", "29500"])
    return st.sampled_from(["a", "2", "x=1,,y=2", "-5", "- x", "-z y", "-", "a b", "1:2"])


@st.composite
def command_lines(draw, actions):
    line = []
    for action in draw(st.lists(st.sampled_from(actions), max_size=5)):
        name = draw(st.sampled_from(action.option_strings))
        if name.startswith("--") and draw(st.booleans()):
            name = name[: draw(st.integers(3, len(name)))]
        if action.nargs == 0:
            line.append(name + draw(st.sampled_from(["", "r3", "t1"] if name == "-m" else [""])))
        else:
            value, joint = draw(values_for(action)), draw(st.sampled_from(["=", None, ""]))
            glued = joint == "=" or (joint == "" and len(name) == 2)
            line += [name + joint + value] if glued else [name, value]
    own = st.sampled_from(
        ["--", "-h", "--nnodes", "3", "--lr=1", "-m", "", "a b", "--exit-timeout"]
    )
    return [
        *line,
        *draw(st.sampled_from([[], ["--"]])),
        "train.py",
        *draw(st.lists(own, max_size=4)),
    ]


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_whatever_torchrun_accepts_means_the_same_here(torchrun, data):
    line = data.draw(command_lines(flags_of(torchrun)))
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            theirs = torchrun.parse_args(line)
    except SystemExit:
        with contextlib.suppress(LaunchError):  # we may be more lenient, but never crash
            parser.parse(line)
    else:
        assert_same(parser.parse(line), theirs)


def test_pet_variables_replace_the_defaults_and_the_command_line_wins(torchrun, monkeypatch):
    for action in flags_of(torchrun):
        value = next(iter(action.choices or ["2"]))
        monkeypatch.setenv(f"PET_{action.dest.upper()}", value)
    monkeypatch.setenv("PET_MODULE", "0")
    line = ["--role=given", "train.py"]
    ours = parser.parse(line)
    assert_same(ours, torchrun_parser().parse_args(line))
    assert (ours.role, ours.max_restarts, ours.standalone, ours.module) == ("given", 2, True, False)


def test_a_scripts_arguments_are_never_ours():
    line = ["train.py", "--n", "--r=3", "--log", "--master", "--help"]
    assert parser.parse(line) == Options(command=line)


@pytest.mark.parametrize(
    ("prefix", "name"), [("--local-a", "local_addr"), ("--e", "event_log_handler")]
)
def test_our_flags_break_none_of_torchruns_prefixes(prefix, name):
    assert getattr(parser.parse([prefix, "x", "train.py"]), name) == "x"


def test_any_other_ambiguous_prefix_lists_the_candidates():
    with pytest.raises(LaunchError, match="--w could be --wrap or --warn-before"):
        parser.parse(["--w", "60", "train.py"])


@pytest.mark.parametrize(
    "line", [["--nproc-per_node=2"], ["--standalone=1"], ["-O"], ["--rdzv=x"], ["--role", "-m"]]
)
def test_what_torchrun_refuses(line):
    with pytest.raises(LaunchError):
        parser.parse([*line, "train.py"])


def test_our_options_come_from_the_environment_too(monkeypatch):
    monkeypatch.setenv("SAFELAUNCH_EXIT_TIMEOUT", "4")
    monkeypatch.setenv("SAFELAUNCH_KEEP_DESCENDANTS", "1")
    assert parser.parse(["s"]) == Options(["s"], exit_timeout=4, keep_descendants=True)


RELEASED = [each.split() for each in (CASES / "released-options.txt").read_text().splitlines()[1:]]


@pytest.mark.parametrize("released", RELEASED, ids=lambda words: words[0])
def test_released_options_and_variables_keep_their_meaning(released, monkeypatch):
    name, *variables = released
    assert list(grammar.normalise([name, "1"], flags())[0]) == [name]
    (flag,) = [each for each in flags() if each.name == name]
    for variable in variables:
        with monkeypatch.context() as patch:
            patch.setenv(variable, "7")
            assert getattr(parser.parse(["s"]), flag.field) == flag.kind(7)
