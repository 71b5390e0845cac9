"""The checksums of a stored detector, and reading format 1."""

import hashlib
import json
import random
import re
from dataclasses import asdict

import pytest
import torch

from tsplat.errors import TsplatError
from tsplat_readers.live import LiveDetector
from tsplat_readers.registry import METHODS, STANDARD_VARIANT, ScorerConfig
from tsplat_readers.serialization import pack_scorer, pack_tensors, unpack_scorer

SHAPE = {"n_layers": 4, "width": 8}
CONFIG = METHODS["three-stream-plus"][STANDARD_VARIANT].fill_defaults()


@pytest.fixture
def files():
    return pack_scorer(CONFIG.build(**SHAPE), CONFIG, SHAPE, completion=True)


def flip_bit(data, bit_index):
    corrupted_data = bytearray(data)
    corrupted_data[bit_index // 8] ^= 1 << bit_index % 8
    return bytes(corrupted_data)


def test_every_bit_flip_in_the_description_names_the_file(files):
    for bit_index in range(8 * len(files["detector.json"])):
        with pytest.raises(TsplatError, match=r"detector\.json is corrupt"):
            unpack_scorer(files | {"detector.json": flip_bit(files["detector.json"], bit_index)})


@pytest.mark.parametrize("name", ["detector.json", "weights.safetensors"])
def test_corruption_of_an_export_names_the_file(files, tmp_path, name):
    for other_name, data in files.items():
        (tmp_path / other_name).write_bytes(data)
    rng, data = random.Random(0), files[name]
    corrupted_versions = [flip_bit(data, rng.randrange(8 * len(data))) for _ in range(100)]
    for _ in range(50):
        start, end = sorted(rng.sample(range(len(data) + 1), 2))
        corrupted_versions += [data[:start] + bytes(end - start) + data[end:], data[:start]]
    for version in {*corrupted_versions, bytes(len(data)), data + b" "} - {data}:
        (tmp_path / name).write_bytes(version)
        with pytest.raises(TsplatError, match=re.escape(f"{tmp_path / name} is corrupt")):
            LiveDetector.load(tmp_path)


def test_checksums_follow_the_documented_rule_and_a_newer_format_is_rejected(files):
    description = json.loads(files["detector.json"])
    unsigned_json = files["detector.json"].replace(description["sha256"].encode(), b"0" * 64)
    assert description["sha256"] == hashlib.sha256(unsigned_json).hexdigest()
    assert description["weights_sha256"] == hashlib.sha256(files["weights.safetensors"]).hexdigest()
    assert (description["format"], description["completion"]) == (2, True)

    format_3_json = unsigned_json.replace(b'"format": 2', b'"format": 3')
    format_3_json = format_3_json.replace(b"0" * 64, hashlib.sha256(format_3_json).hexdigest().encode())
    with pytest.raises(TsplatError, match="has format 3, and this tsplat reads up to 2"):
        unpack_scorer(files | {"detector.json": format_3_json})


def test_format_1_loads_its_weights_unchanged():
    state = {name: torch.rand_like(tensor) for name, tensor in CONFIG.build(**SHAPE).state_dict().items()}
    description = {"format": 1, "design": asdict(CONFIG), "cache": SHAPE}
    files = {"detector.json": json.dumps(description).encode(), "weights.safetensors": pack_tensors(state)}
    torch.testing.assert_close(dict(unpack_scorer(files).state_dict()), state, rtol=0, atol=0)


def test_the_algorithm_version_is_not_a_setting():
    assert (CONFIG.algorithm_version, ScorerConfig("probe").algorithm_version) == (2, 1)
    assert asdict(ScorerConfig("probe").fill_defaults()) == {"kind": "probe", "settings": {"inverse_strength": 0.01}}
