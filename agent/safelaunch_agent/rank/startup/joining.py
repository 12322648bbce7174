"""Tells the job's own `init_process_group()` from one for a private group."""

import json
import os
from typing import Any
from urllib.parse import parse_qsl, urlparse


def is_for_job(config: str, url: object, rank: Any = -1, world_size: Any = -1, **_: object) -> bool:
    """The arguments are those of torch's `rendezvous()`; `config` is a `RankConfig` as JSON."""
    try:
        own, address = json.loads(config), urlparse(str(url))
        query = dict(parse_qsl(address.query))
        place = (
            address.port if address.scheme == "tcp" else os.environ["MASTER_PORT"],
            rank if rank != -1 else query.get("rank") or os.environ["RANK"],
            world_size if world_size != -1 else query.get("world_size") or os.environ["WORLD_SIZE"],
        )
        # A task's script chooses its own port.
        port = own["store"][1] if own["tasks_port"] is None else int(place[0] or 0)
        wanted = [port, own["rank"], own["world_size"]]
        return address.scheme in ("env", "tcp") and [int(each or 0) for each in place] == wanted
    except (KeyError, TypeError, ValueError):  # which torch is about to complain of
        return False
