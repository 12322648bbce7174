"""Starts, signals and ends processes: the guard, the ranks, their descendants and the store.

It may import all but `daemon`, `head`, `node` and `recovery`. Of `rank` it needs only `startup`,
since under `--preload` the guard becomes the ranks.
"""
