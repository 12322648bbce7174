"""Tells which children serve a `multiprocessing.Manager()`, which does not show from outside."""

import contextlib
import sys

from safelaunch_agent.model.patterns import lazy

# Made up by multiprocessing, so that no client outside the rank's family knows it.
PRIVATE_ADDRESS = lazy(r"/pymp-|\0listener-")


def private_managers() -> tuple[int, ...]:
    with contextlib.suppress(Exception):  # it is not imported, or its private names have changed
        shut_down = sys.modules["multiprocessing.managers"].BaseManager._finalize_manager
        finalizers = list(sys.modules["multiprocessing.util"]._finalizer_registry.values())
        servers = (each._args[:2] for each in finalizers if each._callback is shut_down)
        return tuple(
            process.pid
            for process, address in servers
            if isinstance(address, str) and PRIVATE_ADDRESS.search(address)
        )
    return ()
