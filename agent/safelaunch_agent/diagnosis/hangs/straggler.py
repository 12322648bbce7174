"""Finds the rank that the others keep waiting for."""

import statistics
from collections.abc import Mapping

CLEAR_LEAD = 0.1  # of the others' time; a rank that is 30% slower costs them 0.23


def find_straggler(waiting_shares: Mapping[int, float]) -> int | None:
    """It waits least, since everyone is there when it comes."""
    if len(waiting_shares) < 2:
        return None
    slowest = min(waiting_shares, key=waiting_shares.__getitem__)
    others = statistics.median(share for rank, share in waiting_shares.items() if rank != slowest)
    return slowest if others - waiting_shares[slowest] >= CLEAR_LEAD else None
