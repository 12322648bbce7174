"""Starts `wrapped` in each Python beneath `--wrap`, and then leaves `sys.path`.

Any Python that the user's command starts may read this file, so it sticks to the oldest syntax.
"""

import os
import sys

sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
try:  # noqa: SIM105
    __import__("safelaunch.torch_api.wrapped", fromlist=["install"]).install()
except Exception:  # a Python without safelaunch; if it was the one to launch, the wrapper says so
    pass

# Hand over to the module that this one shadowed. If there is none, `site` expects the ImportError.
_this_module = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
