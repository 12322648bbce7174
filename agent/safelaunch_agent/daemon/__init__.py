"""The event loop. It feeds the state machines, carries out what they ask, and decides nothing.

Start at `agent.py`; `head.py` is the head's addition. It may import every other folder but `rank`,
and is the only one that imports `protocol` and `recovery`.
"""
