"""Looks from outside: /proc, cgroups, NVML, stacks, and the preflight check.

It imports `system` and `model`, and leaves it to `diagnosis` to judge what it sees.
"""
