"""How a rank reads its own steps, stacks and collectives."""

import pytest

from harness import assert_quiet
from safelaunch_agent.model.stacks import Frame
from safelaunch_agent.model.time_use import Flames, Use, site_of
from safelaunch_agent.rank.timing.collectives import sum_up
from safelaunch_agent.rank.torch_private import Record

LIB = "/venv/lib/python3.11/site-packages/"
MODULE, LOADER = (
    "@torch/nn/modules/module.py:_call_impl",
    "@torch/utils/data/dataloader.py:__next__",
)
TRAINER = "t.py:main @transformers/trainer.py:train"


@pytest.mark.parametrize(
    ("stack", "use", "line", "within"),
    [
        (f"t.py:main {MODULE} m.py:forward {MODULE}", Use.COMPUTE, "forward", None),
        (f"t.py:train_step {LOADER} d.py:decode @PIL/Image.py:load", Use.DATA, "decode", "load"),
        (f"t.py:validate {MODULE} m.py:forward", Use.EVALUATING, "validate", None),
        ("t.py:main t.py:get_batch", Use.DATA, "get_batch", None),
        (f"t.py:main t.py:evaluate {LOADER}", Use.EVALUATING, "evaluate", None),
        (f"{TRAINER} @transformers/trainer.py:_save", Use.SAVING, "main", "_save"),
        (f"{TRAINER} @wandb/run.py:log /lib/python3.11/queue.py:put", Use.OTHER, "main", "log"),
        (f"@titan/train.py:main {MODULE} @titan/m.py:forward", Use.COMPUTE, "forward", None),
    ],
)
def test_what_a_stack_is_spent_on(stack, use, line, within):
    calls = (each.replace("@", LIB).split(":") for each in stack.split())
    site = site_of([Frame(file, 1, function) for file, function in calls])
    assert (site.use, site.line.function, site.within and site.within.function) == (
        use,
        line,
        within,
    )


def test_rare_stacks_keep_their_time():
    paths = [((Use.DATA, (Frame("t.py", line, "f"),)), float(line)) for line in range(1, 11)]
    kept = dict(Flames.of(paths, most=2).paths())
    assert len(kept) == 3 and kept[Use.DATA, ()] == 36 and sum(kept.values()) == 55


def times_of(steps):
    """Each step is its length, and its collectives' durations."""
    records, ends = [], [0.0]
    for length, *durations in steps:
        made = int(1e9 * (ends[-1] + length / 2))
        shape = (("Float", [10**6]),)
        blank = Record("0", 0, 0, "all_reduce", False, True, False, made, shape, None)
        records += [blank._replace(seconds=each) for each in durations]
        ends.append(ends[-1] + length)
    return sum_up(records, ends)


def test_overlapping_collectives_count_once():
    times = times_of([(1.0, *[0.03] * 20)] * 20)
    assert (times.longest, times.total, times.needless) == pytest.approx((0.03, 0.6, 0), abs=1e-6)


def test_a_network_that_varies_is_no_uneven_work():
    assert times_of([(1.0, 0.1), (1.4, 0.5)] * 20).needless == pytest.approx(0, abs=1e-6)
    assert times_of([(1.0, 0.1), (1.0, 0.5)] * 20).needless == pytest.approx(0.2, abs=0.01)


def test_a_long_pause_is_left_out():
    assert times_of([(1.0, 0.1)] * 10 + [(30.0, 29.0)] + [(1.0, 0.1)] * 10).longest < 0.11


def test_steps_are_counted_once_and_leave_a_compiled_optimizer_alone(lab):
    script = lab.script("""
        import torch, safelaunch
        from safelaunch_agent.rank import progress
        first, second = (torch.nn.Parameter(torch.ones(1)) for _ in range(2))
        first.grad = second.grad = torch.ones(1)
        optimizers = [torch.optim.SGD([each], lr=1.0) for each in (first, second)]
        for step in range(5):
            for each in optimizers:
                each.step()
            safelaunch.heartbeat(step)
        print("steps", progress.steps)

        torch._dynamo.config.error_on_recompile = True
        compiled = torch.compile(lambda: optimizers[0].step(), backend="eager")
        for _ in range(5):
            compiled()
        print("weight", first.item())
    """)
    run = lab.launch(script)
    assert run.finish() == 0
    assert "steps 5\n" in run.output and "weight -9.0" in run.output
    assert_quiet(run)
