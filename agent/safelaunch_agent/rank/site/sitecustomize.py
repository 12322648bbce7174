"""Starts the bootstrap inside an ordinary `python script.py`, and then hides itself.

The agent puts this folder first on PYTHONPATH. A runner that executes the script was rejected: its
frames show in every stack, and it cannot reach a Python that a shell wrapper starts.

Any Python that the user's command starts may read this file, so it sticks to the oldest syntax.
"""

import os
import sys


def _leave_the_path():  # type: () -> None
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    entries = [entry for entry in os.environ.get("PYTHONPATH", "").split(":") if entry != here]
    if entries:
        os.environ["PYTHONPATH"] = ":".join(entries)
    else:
        os.environ.pop("PYTHONPATH", None)


def _serve_as_guard(config):  # type: (str) -> None
    """Returns only in a fork. Whatever goes wrong, this process must not run the script."""
    try:
        from safelaunch_agent.rank import bootstrap
        from safelaunch_agent.runtime import forking_guard

        bootstrap.prepare()
        forking_guard.serve(config)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)


def _start_bootstrap(config):  # type: (str) -> None
    try:
        from safelaunch_agent.rank import bootstrap

        bootstrap.start(config)
    except Exception as error:
        if '"announce_fallback":true' in config:
            sys.stderr.write(
                "safelaunch: "
                + sys.executable
                + " cannot run the bootstrap ("
                + str(error)
                + "); its ranks are supervised as processes, without heartbeats or a barrier."
                + " Install the same safelaunch for it.\n"
            )


_leave_the_path()
if "_SAFELAUNCH_PRELOAD" in os.environ:
    _serve_as_guard(os.environ.pop("_SAFELAUNCH_PRELOAD"))
    _leave_the_path()
if "_SAFELAUNCH_RANK" in os.environ:
    _start_bootstrap(os.environ.pop("_SAFELAUNCH_RANK"))

# Hand over to the module that this one shadowed. If there is none, `site` expects the ImportError.
_this_module = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
