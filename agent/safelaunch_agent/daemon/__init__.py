"""The event loop. It feeds the state machines, and carries out what they ask.

Start at `agent.py`, which runs `node.py`, `head.py` or both. It may import every other folder but
`rank`. No other folder with I/O imports `head`, `node` or `recovery`.
"""
