"""Lossless codecs for large arrays, of which image frames gain most."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from distrl.core.errors import InputError, ProtocolError

Compression = Literal["none", "lz4", "zstd"]


class Codec(NamedTuple):
    compress: Callable[[Any], bytes]
    decompress: Callable[[Any, int], bytes]  # stops at about the size that it is told
    error: type[Exception]

    def expand(self, packed: Any, size: int) -> bytes:
        try:
            if len(data := self.decompress(packed, size)) == size:
                return data
        except self.error:
            pass
        raise ProtocolError("a compressed array does not expand to its declared size")


@functools.cache
def find_codec(name: Compression) -> Codec | None:
    if name == "none":
        return None
    try:
        library = importlib.import_module("lz4.block" if name == "lz4" else "zstandard")
    except ImportError:
        raise InputError(
            f"compression={name} needs the compression extra. Run `pip install lz4 zstandard`."
        ) from None
    if name == "lz4":
        return Codec(
            functools.partial(library.compress, store_size=False), library.decompress, library.LZ4BlockError
        )

    def decompress(packed: Any, size: int) -> bytes:
        """As a stream, since the frame's own claim of its size would be allocated unchecked."""
        reader = library.ZstdDecompressor(max_window_size=1 << 23).stream_reader(packed)
        data: bytes = reader.read(size + 1)
        return data

    return Codec(library.ZstdCompressor(level=1).compress, decompress, library.ZstdError)
