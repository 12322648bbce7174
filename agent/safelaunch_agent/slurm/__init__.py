"""All that we know of SLURM: its variables, commands and configuration.

It imports only `model`.
"""
