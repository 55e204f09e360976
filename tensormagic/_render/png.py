"""The few lines of PNG that a picture needs, which spare every user an imaging library."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Sequence

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_RGB, _INDEXED = 2, 3


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def encode_png(rows: Sequence[bytes], columns: int, palette: bytes = b"") -> bytes:
    """Each row holds indices into `palette`, or RGB triples if there is none."""
    header = struct.pack(">II5B", columns, len(rows), 8, _INDEXED if palette else _RGB, 0, 0, 0)
    colours = _chunk(b"PLTE", palette) if palette else b""
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    return _SIGNATURE + _chunk(b"IHDR", header) + colours + _chunk(b"IDAT", pixels) + _chunk(b"IEND", b"")
