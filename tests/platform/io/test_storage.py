"""Vectored reads and writes on a disk, and streaming uploads to an S3 server on loopback."""

import os
import sys
import threading
from itertools import pairwise

import numpy as np
import pytest
import s3fs
from moto.server import ThreadedMotoServer

from tsplat.io import s3_upload
from tsplat.io.storage import Storage

PART_BYTES = 5 * 2**20


@pytest.fixture(scope="module")
def s3_storage():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        patch.setattr(s3_upload, "PART_BYTES", PART_BYTES)
        # A cached filesystem instance keeps the endpoint that it first connected to.
        s3fs.S3FileSystem.clear_instance_cache()
        storage = Storage("s3://storage-test/workspace")
        storage.fs.mkdir("storage-test")
        yield storage
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


@pytest.fixture(params=["disk", "s3", "memory"])
def storage(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("s3_storage")
    return Storage(str(tmp_path) if request.param == "disk" else f"memory://{tmp_path}")


def split_randomly(buffer, range_count):
    """Return `range_count` consecutive (offset, view) ranges of `buffer`, some of which may be empty."""
    offsets = sorted(np.random.default_rng(0).integers(len(buffer) + 1, size=range_count - 1).tolist())
    return [(start, memoryview(buffer)[start:end]) for start, end in pairwise([0, *offsets, len(buffer)])]


def assert_round_trip(storage, size, buffer_count):
    content = np.random.default_rng(size).bytes(size)
    storage.write_files({"a/file": (view for _, view in split_randomly(content, buffer_count))})
    actual = bytearray(size)
    storage.read_into("a/file", split_randomly(actual, buffer_count)[::-1])
    is_identical = storage.read_bytes("a/file") == actual == content
    assert is_identical


@pytest.mark.parametrize(
    ("size", "buffer_count"), [(0, 2), (10_000, 3000), (PART_BYTES, 3), (2 * PART_BYTES + 1, 1), (PART_BYTES + 9, 50)]
)
def test_buffers_are_written_and_read_in_order(storage, size, buffer_count):
    assert_round_trip(storage, size, buffer_count)


def test_partial_transfers_are_continued(tmp_path, monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(os, "writev", lambda descriptor, buffers: os.write(descriptor, b"".join(buffers)[:37]))
    monkeypatch.setattr(os, "preadv", lambda descriptor, buffers, *args: preadv(descriptor, [buffers[0][:7]], *args))
    assert_round_trip(Storage(str(tmp_path)), 1000, 20)


@pytest.mark.skipif(sys.platform != "linux", reason="needs posix_fadvise")
def test_a_partly_cached_file_is_read_completely(tmp_path):
    storage = Storage(str(tmp_path))
    content = np.random.default_rng(0).bytes(2**23)
    storage.write_files({"file": content})
    with (tmp_path / "file").open("rb") as file:
        os.posix_fadvise(file.fileno(), len(content) // 2, 0, os.POSIX_FADV_DONTNEED)
    ranges = split_randomly(bytearray(len(content)), 20)[::2]
    storage.read_into("file", ranges)
    assert all(buffer == content[offset : offset + len(buffer)] for offset, buffer in ranges)


def test_a_range_beyond_the_end_raises_eof_error(storage):
    storage.write_files({"short": b"0123456789"})
    with pytest.raises(EOFError):
        storage.read_into("short", [(4, memoryview(bytearray(3))), (7, memoryview(bytearray(4)))])


def test_parts_are_uploaded_concurrently_before_the_input_ends(s3_storage, monkeypatch):
    call_s3 = s3_storage.fs.call_s3
    barrier = threading.Barrier(3, timeout=60)

    def call_after_barrier(method, **arguments):
        if method == "upload_part" and arguments["PartNumber"] <= 2:
            barrier.wait()
        return call_s3(method, **arguments)

    def generate_buffers():
        yield bytes(2 * PART_BYTES)
        barrier.wait()
        yield b"end"

    monkeypatch.setattr(s3_storage.fs, "call_s3", call_after_barrier)
    s3_storage.write_files({"streamed/file": generate_buffers()})
    assert s3_storage.list_sizes("streamed") == {"streamed/file": 2 * PART_BYTES + 3}


def test_a_failed_upload_leaves_no_object_and_no_parts(s3_storage):
    def generate_buffers():
        yield bytes(PART_BYTES + 1)
        raise MemoryError

    with pytest.raises(MemoryError):
        s3_storage.write_files({"failed": generate_buffers()})
    assert not s3_storage.exists("failed")
    assert s3_storage.fs.list_multipart_uploads("storage-test") == []
