"""Response bodies under a size limit. httpx's own decoders expand each chunk in full, whatever its ratio."""

import zlib
from collections.abc import Iterable, Iterator

from flowsieve.common.http.errors import BodyError

_CHUNK_BYTES = 1 << 20
_GZIP_OR_ZLIB_HEADER = zlib.MAX_WBITS | 32


def decode_body(raw_chunks: Iterable[bytes], content_encoding: str, max_bytes: int) -> Iterator[bytes]:
    """Yield the decompressed body. Raise BodyError once it exceeds `max_bytes`, before or after decompression."""
    chunks = _limit_size(raw_chunks, max_bytes)
    match content_encoding.strip().lower():
        case "gzip" | "x-gzip" | "deflate":
            yield from _limit_size(_decompress_chunks(chunks), max_bytes)
        case "br" | "zstd" | "compress":
            raise BodyError(f"the response has Content-Encoding {content_encoding}, which was not requested")
        case _:
            yield from chunks


def _limit_size(chunks: Iterable[bytes], max_bytes: int) -> Iterator[bytes]:
    byte_count = 0
    for chunk in chunks:
        byte_count += len(chunk)
        if byte_count > max_bytes:
            raise BodyError(f"the response body exceeds the limit of {max_bytes:,} bytes")
        yield chunk


def _decompress_chunks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    decompressor = zlib.decompressobj(_GZIP_OR_ZLIB_HEADER)
    try:
        for chunk in chunks:
            while chunk and not decompressor.eof:
                yield decompressor.decompress(chunk, _CHUNK_BYTES)
                chunk = decompressor.unconsumed_tail
    except zlib.error:
        raise BodyError("the compressed response body is corrupt") from None
