"""What follows an attempt or a job: a restart, a swap, a requeue, or the end.

Under `--recover`, `evidence.py` sums a failed attempt up, `blame.py` finds whose fault it is, and
`cures.py` picks the cheapest cure. No I/O. It imports only `model`.
"""
