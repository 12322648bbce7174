"""Starts the bootstrap inside an ordinary `python script.py`, and then leaves `sys.path`.

The agent puts this folder first on PYTHONPATH. A runner that executes the script was rejected: its
frames show in every stack, and it cannot reach a Python that a shell wrapper starts. The variables
stay in the environment, since the Python that trains may be any of this one's descendants.

Any Python that the user's command starts may read this file, so it sticks to the oldest syntax.
"""

import os
import sys


def _leave_the_path():  # type: () -> None
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]


def _serve_as_guard():  # type: () -> None
    """Returns only in a fork. Whatever goes wrong, this process must not run the script."""
    try:
        from safelaunch_agent.process import forking_guard
        from safelaunch_agent.rank.startup import bootstrap

        bootstrap.prepare()
        forking_guard.serve()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)


def _start_bootstrap(value):  # type: (str) -> None
    """The first Python on the way down signs the variable with its pid, which an exec keeps."""
    first, _, config = value.partition(" ")
    is_first, modules_before = first in ("-", str(os.getpid())), set(sys.modules)
    try:
        from safelaunch_agent.rank.startup import bootstrap

        if is_first:
            os.environ["_SAFELAUNCH_RANK"] = str(os.getpid()) + " " + config
            bootstrap.start_now(config, modules_before)
        else:
            bootstrap.start_if_it_joins(config, modules_before)
    except Exception as error:
        if first == "-" and '"announce_fallback":true' in config:
            sys.stderr.write(
                "safelaunch: "
                + sys.executable
                + " cannot run the bootstrap ("
                + str(error)
                + "); its ranks are supervised as processes, without heartbeats or a barrier."
                + " Install the same safelaunch for it.\n"
            )


_leave_the_path()
if os.environ.pop("_SAFELAUNCH_PRELOAD", None):
    _serve_as_guard()
if "_SAFELAUNCH_RANK" in os.environ:
    _start_bootstrap(os.environ["_SAFELAUNCH_RANK"])

# Hand over to the module that this one shadowed. If there is none, `site` expects the ImportError.
_this_module = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
