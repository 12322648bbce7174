"""Finds the head, and carries messages between nodes, encrypted if there is a secret.

It imports `slurm`, `system` and `model`.
"""
