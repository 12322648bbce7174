"""Thin layers over Linux and asyncio, and the one way to run a helper process.

It imports only `model`.
"""
