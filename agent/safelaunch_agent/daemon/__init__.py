"""The event loop. It feeds the state machines, and carries out what they ask.

Start at `agent.py`; `head.py` is the head's addition. It may import every other folder but `rank`.
No other folder with I/O imports `protocol` or `recovery`.
"""
