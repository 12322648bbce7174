"""`safelaunch-ctl`, a command of its own so that `safelaunch` can keep torchrun's grammar.

It reaches a job only through an agent's socket, and imports neither `cli` nor `start`.
"""
