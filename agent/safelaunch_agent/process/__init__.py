"""Starts, signals and ends processes: the guard, the ranks, their descendants and the store.

It imports `net`, `probes`, `output` and what those do. Under `--preload` the guard becomes the
ranks, so it also imports `rank.startup`.
"""
