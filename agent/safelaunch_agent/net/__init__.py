"""Finds the head, and carries messages between nodes, encrypted.

It imports `slurm`, `system` and `model`.
"""
