"""What runs on each node. Private: the public surface is the `safelaunch` command.

docs/architecture.md follows a job through these folders.
"""
