"""Reads from an S3 server on loopback that drops connections in the middle of a response."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import s3fs

from tsplat.io.storage import Storage

# s3fs reads an object of more than 50 MiB as concurrent ranges.
OBJECT_SIZE = 51 * 2**20


class DroppingHandler(BaseHTTPRequestHandler):
    """Serves one object, and truncates the first response for each range."""

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", str(OBJECT_SIZE))
        self.end_headers()

    def do_GET(self):
        first_byte, last_byte = map(
            int, self.headers.get("Range", f"0-{OBJECT_SIZE - 1}").removeprefix("bytes=").split("-")
        )
        body = self.server.content[first_byte : last_byte + 1]
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if first_byte not in self.server.dropped_offsets:
            self.server.dropped_offsets.add(first_byte)
            body = body[: len(body) // 2]
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), DroppingHandler) as server:
        server.content, server.dropped_offsets = np.random.default_rng(0).bytes(OBJECT_SIZE), set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        # A cached filesystem instance keeps the endpoint that it first connected to.
        s3fs.S3FileSystem.clear_instance_cache()
        yield server
        s3fs.S3FileSystem.clear_instance_cache()
        server.shutdown()


def read_object(storage):
    return storage.read_bytes("object")


def read_range(storage):
    buffer = bytearray(OBJECT_SIZE)
    storage.read_into("object", [(0, memoryview(buffer))])
    return buffer


def read_local_copy(storage):
    (path,) = storage.get_local_paths(["object"])
    return Path(path).read_bytes()


@pytest.mark.parametrize("read", [read_object, read_range, read_local_copy])
def test_a_large_read_is_retried_when_its_connection_drops(server, read):
    is_identical = read(Storage("s3://bucket/workspace")) == server.content
    assert is_identical and server.dropped_offsets
