"""Which failure is the root cause, and what cures it. Start at `root_cause.py`."""
