"""Numbers, as sentences have them."""

import math


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def percent(share: float) -> str:
    """Only certainty reads as 100%, and only impossibility as 0%."""
    if math.isnan(share):
        return "unknown"
    if 0 < share < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def chance(share: float) -> str:
    """Like `percent`, where it matters how small a small one is."""
    return f"{share:.1e}" if 0 < share < 0.001 else percent(share)
