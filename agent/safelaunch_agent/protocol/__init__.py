"""The life of a job: join, run, barrier, destroy, store close, exit. Start at `transitions.py`.

`coordinator.py` is the head's state machine and `node.py` each agent's: events in, instructions
out, and time as an argument. No I/O. It imports `model`, and asks `diagnosis` and `recovery`.
"""
