"""From evidence to who holds the job or has failed it, and from that to words.

No I/O. It imports only `model`.
"""
