"""What a rank's DistributedDataParallel shows, once its attempt has failed."""

import enum
import zlib

import msgspec
from msgspec import Struct

LONGEST_OUTLINE = 2**22
Parameters = tuple[tuple[str, tuple[int, ...]], ...]  # each one's name and shape


class Backward(enum.Enum):
    """How its last backward pass has ended."""

    UNKNOWN = "unknown"
    COMPLETE = "complete"
    PARTIAL = "partial"  # it has not reached all parameters


class DdpState(Struct, frozen=True):
    outlines: tuple[bytes, ...] = ()  # of its models
    # The spans of its group's ranks, while it is in the constructor of the only model given.
    wrapping: tuple[tuple[int, int, int], ...] = ()
    backward: Backward = Backward.UNKNOWN
    left_out: tuple[str, ...] = ()  # the first of the parameters that it has not reached


def outline_of(parameters: Parameters) -> bytes:
    """Compressed, since every rank sends its own."""
    return zlib.compress(msgspec.json.encode(parameters))


def parameters_in(outline: bytes) -> Parameters:
    try:
        text = zlib.decompressobj().decompress(outline, LONGEST_OUTLINE)
        return msgspec.json.decode(text, type=Parameters)
    except (zlib.error, msgspec.DecodeError):
        return ()
