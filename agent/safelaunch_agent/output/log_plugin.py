"""Asks a `--logs-specs` plugin where each rank's output goes."""

import os

from safelaunch_agent.model.job_spec import LogSpec
from safelaunch_agent.output.log_layout import Layout, Stream
from safelaunch_agent.system import torch_call

LOGS_PLUGINS = "torchrun.logs_specs"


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
