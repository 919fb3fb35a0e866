"""Files of the cache that a full disk or a crash has cut off"""

import json
import struct
from pathlib import Path


def _is_whole_file(path: str) -> bool:
    """Each file that matters is JSON or ELF."""
    data = Path(path).read_bytes()
    return _is_whole_json(data) if path.endswith(".json") else _is_whole_elf(data)


def _is_whole_json(data: bytes) -> bool:
    try:
        return bool(json.loads(data))
    except ValueError:
        return False


def _is_whole_elf(data: bytes) -> bool:
    """Its header says where its two tables lie, and it ends with one of them."""
    if len(data) < 64 or not data.startswith(b"\x7fELF"):
        return False
    segments_at, sections_at = struct.unpack_from("<2Q", data, offset=32)
    segment_size, segments = struct.unpack_from("<2H", data, offset=54)
    section_size, sections = struct.unpack_from("<2H", data, offset=58)
    segments_end = segments_at + segments * segment_size
    sections_end = sections_at + sections * section_size
    return len(data) >= max(segments_end, sections_end)
