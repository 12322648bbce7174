"""The options, and from them one checked `JobSpec`. Start at `options.py`, then `settings.py`.

It starts nothing, and imports neither `start` nor the agent's `daemon`.
"""
