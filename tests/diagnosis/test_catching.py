"""Which code around a wait may catch its timeout for good."""

import ast

import pytest

from safelaunch_agent.diagnosis.ranks.catching import may_catch

CATCHES = [
    "try:\n  WAIT\nexcept RuntimeError:\n  pass",
    "try:\n  WAIT\nexcept:\n  log()",
    "try:\n  WAIT\nexcept (KeyError, dist.DistError):\n  pass",
    "try:\n  WAIT\nexcept Exception:\n  if retry: continue\n  raise",
    "try:\n  WAIT\nexcept Exception:\n  sys.exit(0)",
    "try:\n  WAIT\nexcept Exception:\n  sys.exit(code)",
    "try:\n  WAIT\nexcept Exception as error:\n  raise KeyError from error",
    "def f():\n  try:\n    WAIT\n  finally:\n    return",
    "try:\n  try:\n    pass\n  finally:\n    WAIT\nexcept Exception:\n  pass",
    "try:\n  WAIT\nfinally:\n  sys.exit(0)",
    "with contextlib.suppress(Exception):\n  WAIT",
    "with best_effort():\n  for _ in x:\n    WAIT",
]
PASSES_ON = [
    "WAIT",
    "try:\n  WAIT\nfinally:\n  clean()",
    "try:\n  WAIT\nexcept (KeyboardInterrupt, OSError):\n  pass",
    "try:\n  WAIT\nexcept Exception:\n  log()\n  raise",
    "try:\n  WAIT\nexcept Exception as error:\n  raise error",
    "try:\n  WAIT\nexcept Exception:\n  sys.exit(1)",
    "try:\n  pass\nexcept Exception:\n  WAIT",
    "try:\n  pass\nexcept Exception:\n  pass\nelse:\n  WAIT",
    "try:\n  def f():\n    WAIT\nexcept Exception:\n  pass",
    "import torch\nwith torch.no_grad(), open('f'), model.no_sync():\n  WAIT",
    "from safelaunch import section as phase\nwith phase('x'):\n  WAIT",
]


def judge(source, in_library=False):
    line = source[: source.index("WAIT")].count("\n") + 1
    return may_catch(ast.parse(source), line, in_library)


@pytest.mark.parametrize("source", CATCHES + PASSES_ON)
def test_the_users_code(source):
    assert judge(source) == (source in CATCHES)


def test_a_librarys_contexts_pass_errors_on_unless_they_say_otherwise():
    assert not judge("with self.profiler.profile():\n  WAIT", in_library=True)
    assert judge("with suppress(Exception):\n  WAIT", in_library=True)
