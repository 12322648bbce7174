"""torch's `elastic_launch`, carried out by a `safelaunch` process: from Python, and under `--wrap`.

It runs in the caller's process, so it imports `cli`'s parser and plain helpers, but no daemon.
"""
