"""The CRC-32C of concatenated segments, derived from the segments' own checksums without reading the data again.

A CRC is a polynomial over GF(2), and crc(A + B) = crc(A) * x^(8 * len(B)) + crc(B) modulo the generator polynomial.
Polynomials are uint32 values in the CRC's reflected order: bit 31 is the coefficient of x^0.
"""

import math
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

_GENERATOR = np.uint32(0x82F63B78)
_BIT_COUNT = 32
_ONE = 1 << 31


class CrcCombiner:
    """Combines the checksums of consecutive segments. One instance serves any data with the same segment sizes.

    Args:
        sizes: [..., segment] sizes in bytes. Leading dimensions hold independent sequences of segments.
    """

    def __init__(self, sizes: ArrayLike) -> None:
        ends = np.cumsum(sizes, axis=-1, dtype=np.uint64)
        suffix_sizes = ends[..., -1:] - ends
        factors = np.full(ends.shape, _ONE, np.uint32)
        for digit_index in range(math.ceil(int(ends.max()).bit_length() / 8)):
            digits = (suffix_sizes >> (8 * digit_index)) & 0xFF
            factors = _multiply_polynomials(factors, _tabulate_shift_factors(digit_index)[digits])
        self._basis = _expand_basis(factors)

    def combine_checksums(self, checksums: ArrayLike) -> np.ndarray:
        """Return the [...] CRC-32C of each concatenation, from [..., segment] `checksums` that broadcast to `sizes`."""
        return np.bitwise_xor.reduce(self._basis * _unpack_coefficients(checksums), axis=(-2, -1))


def _unpack_coefficients(polynomials: ArrayLike) -> np.ndarray:
    """Return the [..., degree] coefficients."""
    big_endian_values = np.array(polynomials, ">u4", order="C")
    return np.unpackbits(big_endian_values.view(np.uint8)).reshape(*big_endian_values.shape, _BIT_COUNT)


def _expand_basis(polynomials: np.ndarray) -> np.ndarray:
    """Return [..., degree]: each polynomial times x^degree."""
    basis = np.empty((*polynomials.shape, _BIT_COUNT), np.uint32)
    for degree in range(_BIT_COUNT):
        basis[..., degree] = polynomials
        polynomials = (polynomials >> 1) ^ ((polynomials & 1) * _GENERATOR)
    return basis


def _multiply_polynomials(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the elementwise products, with broadcasting."""
    return np.bitwise_xor.reduce(_expand_basis(left) * _unpack_coefficients(right), axis=-1)


@cache
def _tabulate_shift_factors(digit_index: int) -> np.ndarray:
    """Return x^(8 * digit * 256^digit_index) for each digit from 0 to 256."""
    base = _tabulate_shift_factors(digit_index - 1)[256] if digit_index else _ONE >> 8
    powers = np.array([_ONE, base], np.uint32)
    while len(powers) <= 256:
        powers = np.concatenate([powers, _multiply_polynomials(powers[-1:], powers[1:])])
    return powers
