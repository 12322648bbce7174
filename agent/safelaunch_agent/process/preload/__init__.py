"""Makes sure that under `--preload` a fork gets what its own import would have given it.

That holds if the import leaves nothing but memory (`leftovers`), and takes in nothing that is
different for the rank (`inputs`, `chance`, `prologue`, `deeds`). What we know at the import to be
wrong for every rank gets the module refused. What only may be wrong, or shows only when a rank is
due, has it started afresh.
"""
