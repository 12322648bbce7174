"""A node's state machine: what it does with its ranks and the store, on the head's directive.

Start at `node.py`. Events in, instructions out, and time as an argument. No I/O. It imports `model`
and asks `diagnosis`. With `head` it shares only the messages between them.
"""
