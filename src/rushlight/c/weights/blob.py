"""The one blob that holds all weights.

The blob starts with a header of `ALIGNMENT` bytes: the magic `RLWB`, the format's version (32
bits), the blob's size and the hash of its layout (64 bits each), all little-endian. Every weight
follows at an aligned offset.
"""

import hashlib
import struct
from collections.abc import Iterator

from rushlight.c.index.expression import Weight
from rushlight.ir.types import round_up

MAGIC = b"RLWB"
VERSION = 1
ALIGNMENT = 32


class Blob:
    """Lays weights out in order of first use. Equal ones are kept once."""

    def __init__(self, vector_bytes: int) -> None:
        self.alignment = max(vector_bytes, ALIGNMENT)
        """The alignment of the larger weights within the blob, which matters only for speed."""
        self._placed: dict[bytes, tuple[int, Weight]] = {}
        self.size = ALIGNMENT
        self.header = b""

    def __bool__(self) -> bool:
        return bool(self._placed)

    def offset(self, placed: Weight) -> int:
        if placed.digest not in self._placed:
            alignment = self.alignment if placed.data.nbytes >= self.alignment else 8
            offset = round_up(self.size, alignment)
            self._placed[placed.digest] = offset, placed
            self.size = offset + placed.data.nbytes
        return self._placed[placed.digest][0]

    def seal(self, code: str) -> None:
        """Writes the header. The layout's hash is that of the code that reads the blob, which holds
        every offset and shape, and the scalars that never became weights."""
        layout = hashlib.sha256(code.encode()).digest()[:8]
        self.header = MAGIC + struct.pack("<IQ", VERSION, self.size) + layout

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.header + b"".join(self._placed)).hexdigest()

    def chunks(self) -> Iterator[bytes | memoryview]:
        """The blob's bytes, in pieces so that no second copy of the weights is made."""
        yield self.header
        end = len(self.header)
        for offset, each in self._placed.values():
            yield bytes(offset - end)
            yield each.bytes
            end = offset + each.data.nbytes
