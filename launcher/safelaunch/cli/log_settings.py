"""Checks the options about output and resolves them into a `LogSpec`."""

import os
import re
from pathlib import Path

from safelaunch.cli.options import Options
from safelaunch_agent.model.job_spec import LogSpec
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.output.log_layout import LOGS_PLUGINS

PREFIX_VARIABLE = "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"  # it also replaces an empty option


def log_spec(options: Options, ranks: int) -> LogSpec:
    directory = options.log_dir or None
    if directory and os.path.isfile(directory):
        raise LaunchError(f"--log-dir {directory} is a file; name a folder")
    return LogSpec(
        directory and os.path.abspath(directory),
        redirects=stream_masks("--redirects", options.redirects, ranks),
        tee=stream_masks("--tee", options.tee, ranks),
        shown_ranks=_shown_ranks(options.local_ranks_filter),
        prefix_template=options.log_line_prefix_template or os.environ.get(PREFIX_VARIABLE),
        stdout_filters=substrings(options.duplicate_stdout_filters),
        stderr_filters=substrings(options.duplicate_stderr_filters),
        plugin=_plugin(options.logs_specs),
    )


def writable_file(flag: str, path: str | None) -> str | None:
    """Checked now, since at the end of the job it would be too late to choose another."""
    if not path:
        return None
    file = Path(path).absolute()
    try:
        if file.is_dir():
            raise LaunchError(f"{flag} {path} is a folder; name a file")
    except OSError as error:
        raise LaunchError(f"{flag} {path}: {error.strerror}; choose another") from None
    nearest = next(each for each in (file, *file.parents) if os.path.exists(each))
    if not os.access(nearest, os.W_OK) or not (nearest == file or nearest.is_dir()):
        raise LaunchError(f"{flag} {path} cannot be written, because of {nearest}; choose another")
    return str(file)


def stream_masks(flag: str, text: str, ranks: int) -> tuple[int, ...]:
    if re.fullmatch(r"[0-3]", text):
        return (int(text),) * ranks
    if not re.fullmatch(r"\d+:[0-3](,\d+:[0-3])*", text):
        raise LaunchError(
            f"{flag} cannot be {text!r}; give 1 for stdout, 2 for stderr, 3 for both, "
            "or one for each local rank, as in 0:1,1:3"
        )
    masks = {int(rank): int(mask) for rank, mask in re.findall(r"(\d+):(\d)", text)}
    return tuple(masks.get(rank, 0) for rank in range(ranks))


def substrings(text: str | None) -> tuple[str, ...]:
    """Separated by commas; two commas stand for one."""
    if text is None:
        return ()
    return tuple(each.replace("\0", ",") for each in text.replace(",,", "\0").split(","))


def _shown_ranks(text: str) -> frozenset[int] | None:
    try:
        return frozenset(map(int, text.split(","))) if text else None
    except ValueError:
        raise LaunchError(
            f"--local-ranks-filter cannot be {text!r}; give ranks, as in 0,1"
        ) from None


def _plugin(name: str | None) -> str | None:
    if name in (None, "default"):
        return None
    from importlib import metadata  # slow to import, and seldom needed

    if not metadata.entry_points(group=LOGS_PLUGINS, name=name):
        raise LaunchError(f"--logs-specs: no {LOGS_PLUGINS} plugin is called {name!r}; install it")
    return name
