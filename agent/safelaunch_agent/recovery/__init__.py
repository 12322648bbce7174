"""What follows an attempt or a job: a restart, a requeue, or the end.

No I/O. It imports only `model`.
"""
