"""The head's state machine: who is in the job, when ranks start and stop, and the verdict.

Start at `transitions.py`, then read `coordinator.py`. Events in, instructions out, and time as an
argument. No I/O. It imports `model`, and asks `diagnosis` and `recovery`.
"""
