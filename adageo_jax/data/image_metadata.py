"""Removing EXIF, XMP, comments and embedded media from an image file without re-encoding it."""

import re

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
# A marker with a length field: not an escaped 0xFF byte, a restart marker or a fill byte.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_START_OF_SCAN, _END_OF_IMAGE, _APP0, _APP14, _APP15, _COMMENT = 0xDA, 0xD9, 0xE0, 0xEE, 0xEF, 0xFE


def drop_metadata(content: bytes) -> bytes:
    """Strips metadata, including the orientation tag, from a valid JPEG or PNG file."""
    is_png = content.startswith(_PNG_SIGNATURE)
    return _drop_png_metadata(content) if is_png else _drop_jpeg_metadata(content)


def _drop_png_metadata(content: bytes) -> bytes:
    chunks, offset, chunk_type = [_PNG_SIGNATURE], len(_PNG_SIGNATURE), b""
    while offset < len(content) and chunk_type != b"IEND":
        end = offset + 12 + int.from_bytes(content[offset : offset + 4])
        if (chunk_type := content[offset + 4 : offset + 8]) in _PNG_PIXEL_CHUNKS:
            chunks.append(content[offset:end])
        offset = end
    return b"".join(chunks)


def _drop_jpeg_metadata(content: bytes) -> bytes:
    """Copies segments up to the first end-of-image marker; phones append previews and videos."""
    segments, offset = [content[:2]], 2
    while (match := _JPEG_MARKER.search(content, offset)) and match[0][1] != _END_OF_IMAGE:
        marker, start = match[0][1], match.start()
        offset = match.end() + int.from_bytes(content[start + 2 : start + 4])
        if marker == _START_OF_SCAN:  # the compressed data extends to the next marker
            next_match = _JPEG_MARKER.search(content, offset)
            offset = next_match.start() if next_match else len(content)
        segment = content[start:offset]
        # The JFIF and Adobe headers select the colour space.
        if marker == _APP0 and segment[4:9] == b"JFIF\0" and len(segment) >= 18:
            segments.append(b"\xff\xe0\0\x10" + segment[4:16] + b"\0\0")  # JFIF, no thumbnail
        elif marker == _APP14 and segment[4:9] == b"Adobe" and len(segment) >= 16:
            segments.append(b"\xff\xee\0\x0e" + segment[4:16])
        elif not (_APP0 <= marker <= _APP15 or marker == _COMMENT):
            segments.append(segment)
    return b"".join([*segments, b"\xff\xd9"])
