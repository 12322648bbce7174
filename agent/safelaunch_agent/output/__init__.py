"""All that we write for people and tools: the console, logs, the report and the metrics.

It imports `system` and `model`.
"""
