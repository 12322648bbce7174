"""What follows an attempt or a job: a restart, a swap, a requeue, or the end.

`next_step.py` decides that for every job. Under `--recover` it asks `blame.py` whose fault a
failure is, and `cures.py` for the cheapest cure. No I/O. It imports only `model`.
"""
