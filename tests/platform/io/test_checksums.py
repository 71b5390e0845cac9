"""Checksums and their combination, against an independent CRC-32C."""

import sys
import threading

import google_crc32c
import numpy as np
import pytest

from tsplat.io.crc_combination import CrcCombiner
from tsplat.io.hashing import compute_crc32c, compute_crc32c_batch


def test_the_standard_check_value():
    assert compute_crc32c(b"123456789") == 0xE3069283


@pytest.mark.parametrize("sizes", [[0], [9], [0, 1, 0, 255, 256, 257, 0], [3, 65_535, 2**24 + 1, 70_000]])
def test_combined_checksums_equal_the_checksum_of_the_concatenation(sizes):
    segments = list(map(np.random.default_rng(0).bytes, sizes))
    checksum = CrcCombiner(sizes).combine_checksums(compute_crc32c_batch(segments))
    assert checksum == google_crc32c.value(b"".join(segments))


def test_checksums_combine_beyond_4_gib():
    zeros = bytes(2**20)
    segment_count = 2**12 + 1
    expected = google_crc32c.value(b"prefix")
    for _ in range(segment_count):
        expected = google_crc32c.extend(expected, zeros)
    combiner = CrcCombiner([6] + [len(zeros)] * segment_count)
    assert combiner.combine_checksums([compute_crc32c(b"prefix")] + [compute_crc32c(zeros)] * segment_count) == expected


@pytest.mark.parametrize("size", [2**14, 2**20])
def test_another_thread_runs_during_a_checksum(size):
    data = bytes(size)
    compute_crc32c(data)
    start_lock = threading.Lock()
    start_lock.acquire()
    thread = threading.Thread(target=start_lock.acquire)
    switch_interval = sys.getswitchinterval()
    # With no forced switches, `thread` can finish only while this thread releases the GIL.
    sys.setswitchinterval(1000)
    try:
        thread.start()
        start_lock.release()
        for _ in range(2**34 // size):
            compute_crc32c(data)
            if has_finished := not thread.is_alive():
                break
    finally:
        sys.setswitchinterval(switch_interval)
        thread.join()
    assert has_finished
