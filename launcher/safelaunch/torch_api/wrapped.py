"""Beneath `--wrap`: puts our launch in the place of torch's, in any Python that imports that.

`torchrun`, `torch.distributed.run` and `elastic_launch` all end in `launch_agent`, and look it up
only then. Until then a Python pays for this file, which therefore imports next to nothing.
"""

import os
from collections.abc import Callable
from functools import partial
from types import ModuleType

from safelaunch_agent.model.notices import warning
from safelaunch_agent.rank.startup.import_hooks import after_import

VARIABLE = "_SAFELAUNCH_WRAP"
SITE_FOLDER = os.path.join(os.path.dirname(__file__), "site")


def install() -> None:
    after_import("torch.distributed.launcher.api", partial(_replace, os.environ[VARIABLE]))


def _replace(settings: str, api: ModuleType) -> None:
    api.launch_agent = partial(_launch_agent, settings, api.launch_agent)  # type: ignore[attr-defined]


def _launch_agent(
    settings: str,
    original: Callable[..., object],
    config: object,
    entrypoint: Callable[..., object] | str,
    args: list[object],
    **later: object,
) -> object:
    import contextlib
    import json
    import socket

    from safelaunch.torch_api.errors import Unsupported
    from safelaunch.torch_api.launch import launch
    from safelaunch_agent.output.console import say_now

    address, own_arguments = json.loads(settings)
    with socket.socket(socket.AF_UNIX) as to_wrapper:
        with contextlib.suppress(OSError):  # on another node, as beneath srun
            to_wrapper.connect(address)
        try:
            if extras := [name for name, value in later.items() if value is not None]:
                raise Unsupported(f"safelaunch cannot take {extras[0]}")
            if callable(entrypoint) and getattr(config, "start_method", None) == "fork":
                raise Unsupported("our ranks cannot be forks of the caller")
            return launch(config, entrypoint, args, own_arguments, _without_us())
        except Unsupported as error:
            say_now(warning(f"this launch is left to torchrun, since {error}"))
        return original(config, entrypoint, args, **later)


def _without_us() -> dict[str, str]:
    variables = {key: value for key, value in os.environ.items() if key != VARIABLE}
    entries = variables.pop("PYTHONPATH", SITE_FOLDER).split(os.pathsep)
    if kept := [each for each in entries if each != SITE_FOLDER]:
        variables["PYTHONPATH"] = os.pathsep.join(kept)
    return variables
