"""Content digests, checksums and unique names."""

import hashlib
import json
import secrets
import time
from collections.abc import Buffer, Iterable
from itertools import repeat

from tsplat.io.timings import measure_phase

_CANONICAL_JSON = json.JSONEncoder(sort_keys=True, separators=(",", ":"))


def compute_digest(*content: object) -> str:
    """Return 80 bits of the SHA-256 of `content` as JSON, in hex. Stored ids depend on this exact definition."""
    return hashlib.sha256(_CANONICAL_JSON.encode(content).encode()).hexdigest()[:20]


def compute_crc32c(data: Buffer) -> int:
    """Return the CRC-32C of the contiguous buffer `data`, computed without the GIL."""
    return compute_crc32c_batch([data])[0]


def compute_crc32c_batch(buffers: Iterable[Buffer]) -> list[int]:
    """Return the CRC-32C of each contiguous buffer, computed without the GIL and with no Python code between them."""
    # The readers import this module on machines that have only torch and transformers.
    from crc32c import crc32c

    # The arguments are the data, the initial value and gil_release_mode, whose default keeps the GIL below 32 KiB.
    with measure_phase("checksum"):
        return list(map(crc32c, buffers, repeat(0), repeat(1)))


def make_unique_name() -> str:
    """Return a timestamp with a random suffix. Names sort by age, so a later name does not change the minimum."""
    return f"{time.time_ns():016x}{secrets.token_hex(4)}"
