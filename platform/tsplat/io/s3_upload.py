"""Streaming multipart uploads to S3.

In s3fs 2026.9, `pipe` needs the entire object in memory, and a file object uploads one part at a time.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, Any

from tsplat.io.threads import map_prefetched

if TYPE_CHECKING:
    from s3fs import S3FileSystem

PART_BYTES = 16 * 2**20
"""S3 accepts up to 10,000 parts, each but the last of at least 5 MiB. Some servers require them to be equal."""
CONCURRENT_PARTS = 8


def upload_buffers(filesystem: "S3FileSystem", path: str, buffers: Iterable[bytes | memoryview]) -> None:
    """Upload the concatenation of contiguous `buffers` to `path`, which is "bucket/key".

    Parts are uploaded while `buffers` is still being consumed, and about `CONCURRENT_PARTS` of them are in memory.
    If `buffers` or a request raises an error, the upload is aborted and no object is created.
    """
    parts = _split_into_parts(buffers)
    first_part = next(parts, b"")
    if len(first_part) < PART_BYTES:
        filesystem.pipe_file(path, first_part)
        return
    bucket, key, _ = filesystem.split_path(path)
    upload_id = filesystem.call_s3("create_multipart_upload", Bucket=bucket, Key=key)["UploadId"]
    upload = {"Bucket": bucket, "Key": key, "UploadId": upload_id}

    def upload_part(numbered_part: tuple[int, bytes]) -> dict[str, Any]:
        part_number, body = numbered_part
        response = filesystem.call_s3("upload_part", PartNumber=part_number, Body=body, **upload)
        return {"PartNumber": part_number, "ETag": response["ETag"]}

    try:
        uploaded_parts = list(map_prefetched(upload_part, enumerate(chain([first_part], parts), 1), CONCURRENT_PARTS))
        filesystem.call_s3("complete_multipart_upload", MultipartUpload={"Parts": uploaded_parts}, **upload)
    except BaseException:
        # A failure to abort must not replace the original error.
        with suppress(Exception):
            filesystem.call_s3("abort_multipart_upload", **upload)
        raise


def _split_into_parts(buffers: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    """Yield the bytes of `buffers` in parts of `PART_BYTES`. The last part may be shorter."""
    segments: list[memoryview] = []
    free_bytes = PART_BYTES
    for buffer in buffers:
        view = memoryview(buffer)
        while view.nbytes >= free_bytes:
            view = view.cast("B")
            yield b"".join([*segments, view[:free_bytes]])
            view = view[free_bytes:]
            segments = []
            free_bytes = PART_BYTES
        segments.append(view)
        free_bytes -= view.nbytes
    if free_bytes < PART_BYTES:
        yield b"".join(segments)
