"""The ways to start agents: this one alone, a local cluster, or one on each node through srun.

`choose.py` picks one; `wrap.py` leaves the start to a tool. It imports `cli` and `torch_api`, and
is the only caller of the agent's `daemon`.
"""
