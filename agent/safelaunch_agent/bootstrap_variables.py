"""The variables that make a Python start the bootstrap; `rank/site/sitecustomize.py` reads them."""

from pathlib import Path

import msgspec

from safelaunch_agent.protocol.rank_messages import CONFIG_VARIABLE, RankConfig

FOLDER = str(Path(__file__).parent / "rank" / "site")


def for_rank(config: RankConfig, python_path: str | None) -> dict[str, str]:
    return {CONFIG_VARIABLE: f"- {msgspec.json.encode(config).decode()}", **path(python_path)}


def path(python_path: str | None) -> dict[str, str]:
    return {"PYTHONPATH": f"{FOLDER}:{python_path}" if python_path else FOLDER}
