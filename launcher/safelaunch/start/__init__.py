"""The ways to start agents: this one alone, a local cluster, or one on each node through srun.

`choose.py` picks one. It imports `cli`, and is the only caller of the agent's `daemon`.
"""
