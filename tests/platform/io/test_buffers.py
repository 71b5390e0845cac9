"""A buffer is reused only when nothing references it."""

import numpy as np
import torch

from tsplat.io.buffers import allocate_array

SHAPE, DTYPE = (3, 2**19), np.dtype(np.float16)


def test_a_buffer_is_reused_only_after_its_last_view_is_freed():
    array = allocate_array(SHAPE, DTYPE)
    array[:] = 1
    address = array.ctypes.data
    view = torch.from_numpy(array[1:].T)[5:]
    del array
    other_arrays = [allocate_array(SHAPE, DTYPE) for _ in range(10)]
    for other_array in other_arrays:
        other_array[:] = 2
    assert (view == 1).all()
    del view
    assert allocate_array(SHAPE, DTYPE).ctypes.data == address
