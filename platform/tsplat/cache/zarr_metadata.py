"""The `zarr.json` files of a shard, byte for byte as the zarr package writes them.

Creating a shard's arrays through that package holds the GIL for about 10 ms, which stalls every other writer thread.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def serialize_group_metadata(attributes: Mapping[str, Any]) -> bytes:
    """Return the `zarr.json` of a group with the JSON-serializable `attributes`."""
    return json.dumps({"attributes": attributes, "zarr_format": 3, "node_type": "group"}, indent=2).encode()


def serialize_array_metadata(shape: Sequence[int], dtype: np.dtype, inner_shape: Sequence[int] | None = None) -> bytes:
    """Return the `zarr.json` of an uncompressed array that is stored in one file, with CRC-32C checksums.

    Args:
        shape: The array's shape.
        dtype: An integer or floating-point type.
        inner_shape: The shape of the file's chunks under the sharding codec. None stores a single chunk.
    """
    codecs = _describe_codecs(dtype)
    if inner_shape is not None:
        sharding = {
            "chunk_shape": inner_shape,
            "codecs": codecs,
            "index_codecs": _describe_codecs(np.dtype(np.uint64)),
            "index_location": "end",
        }
        codecs = [{"name": "sharding_indexed", "configuration": sharding}]
    metadata = {
        "shape": shape,
        "data_type": dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": dtype.type(0).item(),
        "codecs": codecs,
        "attributes": {},
        "zarr_format": 3,
        "node_type": "array",
        "storage_transformers": [],
    }
    return json.dumps(metadata, indent=2).encode()


def _describe_codecs(dtype: np.dtype) -> list[dict[str, Any]]:
    byte_order = {"configuration": {"endian": "little"}} if dtype.itemsize > 1 else {}
    return [{"name": "bytes", **byte_order}, {"name": "crc32c"}]
