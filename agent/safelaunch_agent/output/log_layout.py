"""Where each rank's output goes: torchrun's folder layout, or a `--logs-specs` plugin's."""

import os
from pathlib import Path

from msgspec import Struct

from safelaunch_agent.model.job_spec import LogSpec
from safelaunch_agent.system import torch_call

LOGS_PLUGINS = "torchrun.logs_specs"


class Stream(Struct, frozen=True):
    path: str | None = None  # None is the console
    tee: bool = False


class Layout(Struct, frozen=True):
    streams: list[tuple[Stream, Stream]]  # stdout and stderr, for each local rank
    filtered: tuple[str, str]
    variables: list[dict[str, str]]


def default_layout(spec: LogSpec, attempt_folder: Path | None) -> Layout:
    """Makes the folders. Without one, as for `--log-dir /dev/null`, all goes to the console."""
    ranks = range(len(spec.tee))
    if attempt_folder is None:
        no_error_file = [{"TORCHELASTIC_ERROR_FILE": ""} for _ in ranks]
        return Layout([(Stream(), Stream()) for _ in ranks], (os.devnull,) * 2, no_error_file)

    def stream(local_rank: int, bit: int, name: str) -> Stream:
        shown = spec.shown_ranks is None or local_rank in spec.shown_ranks
        tee = bool(spec.tee[local_rank] & bit)
        if tee or spec.redirects[local_rank] & bit:
            return Stream(f"{attempt_folder}/{local_rank}/{name}.log", tee and shown)
        return Stream(None if shown else os.devnull)

    for local_rank in ranks:
        (attempt_folder / str(local_rank)).mkdir(parents=True)
    return Layout(
        [(stream(rank, 1, "stdout"), stream(rank, 2, "stderr")) for rank in ranks],
        (f"{attempt_folder}/filtered_stdout.log", f"{attempt_folder}/filtered_stderr.log"),
        [{"TORCHELASTIC_ERROR_FILE": f"{attempt_folder}/{rank}/error.json"} for rank in ranks],
    )


def plugin_layout(spec: LogSpec, variables: list[dict[str, str]]) -> Layout:
    return torch_call.call(_plugin_layout, spec, variables)


def _plugin_layout(spec: LogSpec, variables: list[dict[str, str]]) -> Layout:
    from importlib import metadata

    from torch.distributed.elastic.multiprocessing import Std

    plugin = next(iter(metadata.entry_points(group=LOGS_PLUGINS, name=str(spec.plugin)))).load()
    destinations = plugin(
        log_dir=spec.directory,
        redirects=dict(enumerate(map(Std, spec.redirects))),
        tee=dict(enumerate(map(Std, spec.tee))),
        local_ranks_filter=set(spec.shown_ranks) if spec.shown_ranks else None,
    ).reify(dict(enumerate(variables)))

    def stream(rank: int, paths: dict[int, str], teed: dict[int, str]) -> Stream:
        return Stream(paths.get(rank) or None, teed.get(rank, os.devnull) != os.devnull)

    return Layout(
        [
            (
                stream(rank, destinations.stdouts, destinations.tee_stdouts),
                stream(rank, destinations.stderrs, destinations.tee_stderrs),
            )
            for rank in range(len(variables))
        ],
        (
            getattr(destinations, "filtered_stdout", "") or os.devnull,
            getattr(destinations, "filtered_stderr", "") or os.devnull,
        ),
        variables,
    )
