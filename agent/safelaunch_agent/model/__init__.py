"""Plain data that all folders share: the job, messages, events, instructions and the report.

No I/O. It imports nothing else of ours.
"""
