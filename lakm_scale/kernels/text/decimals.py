"""Parse decimal text to float64: Clinger's fast path and the Eisel-Lemire algorithm, with SWAR digit parsing.

Memory layout: text is ASCII at an integer address, and is read in unaligned little-endian words of 8 bytes.

Error bound: a result is either correctly rounded or NaN, which tells the caller to use a slower parser.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from lakm_scale.kernels.jit.compiler import as_kernel_input, inlined_kernel, kernel
from lakm_scale.kernels.jit.intrinsics import I8, I64, leading_zeros, trailing_zeros

_MAX_EXPONENT = 250  # the maximum decimal exponent; far from float64 overflow and from subnormal values
_MAX_EXACT_EXPONENT = 22  # 10**22 is the largest power of ten that float64 represents exactly
_MAX_DIGITS = 19  # any number of this many digits fits in a uint64
_MAX_EXPONENT_DIGITS = 4  # longer exponents are out of range or zero-padded, and could overflow
_WORD_BYTES = 8
_FRACTION_BITS = 1024  # fixed-point precision; leaves more than 64 significant bits in the smallest power
_FLOAT_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(_MAX_EXACT_EXPONENT + 1)])
_INTEGER_POWERS_OF_TEN = 10 ** np.arange(_WORD_BYTES + 1, dtype=np.uint64)
_NEGATIVE_POWERS_OF_TWO = 0.5 ** np.arange(64)
_ZERO, _PLUS, _MINUS, _LOWER_E = b"0+-e"
_LOWERCASE_BIT = 32  # in ASCII


@cache
def get_powers_of_ten() -> tuple[np.ndarray, np.ndarray]:
    """Return the uint64 mantissas and float64 scales of the powers of ten, indexed by `exponent + _MAX_EXPONENT`.

    A mantissa is the top 64 bits of the power. Its scale is the power of two that applies to the high half of a 128-bit
    product with that mantissa.
    """
    mantissas = []
    scales = []
    for exponent in range(-_MAX_EXPONENT, _MAX_EXPONENT + 1):
        fixed_point_power = (10 ** (exponent + _MAX_EXPONENT) << _FRACTION_BITS) // 10**_MAX_EXPONENT
        mantissas.append(fixed_point_power >> (fixed_point_power.bit_length() - 64))
        scales.append(2.0 ** (fixed_point_power.bit_length() - _FRACTION_BITS))
    return as_kernel_input(np.array(mantissas, np.uint64)), as_kernel_input(np.array(scales))


@intrinsic
def load_byte(typing_context: Any, address: Any) -> Any:
    """Load the byte at an integer address, as an int64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.zext(builder.load(builder.inttoptr(arguments[0], I8.as_pointer())), I64)

    return types.int64(types.int64), emit


@intrinsic
def _load_word(typing_context: Any, address: Any) -> Any:
    """Load the unaligned uint64 at an integer address."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], I64.as_pointer()), align=1)

    return types.uint64(types.int64), emit


@intrinsic
def _multiply_high(typing_context: Any, left: Any, right: Any) -> Any:
    """Return the high 64 bits of the product of two uint64 values."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        int128 = ir.IntType(128)
        product = builder.mul(*(builder.zext(factor, int128) for factor in arguments))
        return builder.trunc(builder.lshr(product, int128(64)), I64)

    return types.uint64(types.uint64, types.uint64), emit


@kernel
def _parse_eight_digits(word: Any) -> Any:
    """Convert a word of eight bytes, each a digit from 0 to 9, to a number. The lowest byte is most significant."""
    word = (word * np.uint64(10) + (word >> np.uint64(8))) & np.uint64(0x00FF00FF00FF00FF)
    word = (word * np.uint64(100) + (word >> np.uint64(16))) & np.uint64(0x0000FFFF0000FFFF)
    return (word * np.uint64(10_000) + (word >> np.uint64(32))) & np.uint64(0xFFFFFFFF)


@inlined_kernel
def _parse_digits(cursor: int, value: Any) -> tuple[int, Any]:
    """Append the digits at `cursor` to the uint64 `value`; return their end address and the new value.

    Digits are read a word at a time, because a branch on each digit would often be mispredicted.
    """
    while True:
        # XOR with "0" maps digits to 0..9. Adding 0x76 then sets the high bit of every byte above 9.
        word = _load_word(cursor) ^ np.uint64(0x3030303030303030)
        non_digit_mask = ((word + np.uint64(0x7676767676767676)) | word) & np.uint64(0x8080808080808080)
        if non_digit_mask:
            digit_count = trailing_zeros(non_digit_mask) >> np.uint64(3)
            last_digits = _parse_eight_digits(word << np.uint64(8) << (np.uint64(56) - np.uint64(8) * digit_count))
            return cursor + int(np.int64(digit_count)), value * _INTEGER_POWERS_OF_TEN[digit_count] + last_digits
        cursor += _WORD_BYTES
        value = value * _INTEGER_POWERS_OF_TEN[_WORD_BYTES] + _parse_eight_digits(word)


@kernel
def _multiply_by_power_of_ten(digits: Any, mantissa: Any, scale: float) -> float:
    """Return `digits` times a power of ten, or NaN if the truncated bits of the power could change the rounding."""
    shift = leading_zeros(digits)
    product = _multiply_high(digits << shift, mantissa)  # below the exact product by less than 2
    # The product has 63 or 64 significant bits, of which float64 keeps 53.
    discarded_bits = np.uint64(10) + (product >> np.uint64(63))
    half_ulp = np.uint64(1) << (discarded_bits - np.uint64(1))
    if half_ulp - (product & (half_ulp + half_ulp - np.uint64(1))) <= np.uint64(1):
        return np.nan
    rounded = np.int64(((product >> (discarded_bits - np.uint64(1))) + np.uint64(1)) >> np.uint64(1))
    return float(rounded * float(np.int64(half_ulp + half_ulp)) * _NEGATIVE_POWERS_OF_TWO[shift] * scale)


@inlined_kernel
def parse_number(cursor: int, decimal: int, mantissas: int, scales: int) -> tuple[int, float]:
    """Parse one number.

    Parameters
    ----------
    cursor : int
        The address of its first byte. At least 8 bytes after the end of the text must be readable.
    decimal : int
        The byte that separates the fraction.
    mantissas, scales : int
        The addresses of the arrays of `get_powers_of_ten`.

    Returns
    -------
    The end address and the value. The value is NaN unless the text is a plain number of at most 19 significant digits
    whose rounding is certain; the caller passes other text to Python's `float`.
    """
    is_negative = load_byte(cursor) == _MINUS
    start = cursor + (is_negative | (load_byte(cursor) == _PLUS))
    cursor = start
    digits = np.uint64(0)
    exponent = 0
    while np.uint64(load_byte(cursor) - _ZERO) < np.uint64(10):
        digits = digits * np.uint64(10) + np.uint64(load_byte(cursor) - _ZERO)
        cursor += 1
    digit_count = cursor - start
    if load_byte(cursor) == decimal:
        fraction_start = cursor + 1
        cursor, digits = _parse_digits(fraction_start, digits)
        digit_count = digit_count + cursor - fraction_start
        exponent = fraction_start - cursor
    if digit_count == 0:
        return cursor, np.nan
    while digit_count > _MAX_DIGITS:  # leading zeros are not significant
        if load_byte(start) != _ZERO and load_byte(start) != decimal:
            return cursor, np.nan
        digit_count -= load_byte(start) == _ZERO
        start += 1
    if load_byte(cursor) | _LOWERCASE_BIT == _LOWER_E:
        sign = load_byte(cursor + 1)
        start = cursor + 1 + ((sign == _MINUS) | (sign == _PLUS))
        cursor = start
        power = 0
        while np.uint64(load_byte(cursor) - _ZERO) < np.uint64(10):
            power = power * 10 + load_byte(cursor) - _ZERO
            cursor += 1
        if not 0 < cursor - start <= _MAX_EXPONENT_DIGITS:
            return cursor, np.nan
        exponent += -power if sign == _MINUS else power
    if digits < np.uint64(2**53) and -_MAX_EXACT_EXPONENT <= exponent <= 0:
        value = np.int64(digits) / _FLOAT_POWERS_OF_TEN[np.uint64(-exponent)]
    elif digits == np.uint64(0):
        value = 0.0
    elif abs(exponent) <= _MAX_EXPONENT:
        offset = _WORD_BYTES * (exponent + _MAX_EXPONENT)
        value = _multiply_by_power_of_ten(
            digits, _load_word(mantissas + offset), np.uint64(_load_word(scales + offset)).view(np.float64)
        )
    else:
        value = np.nan
    return cursor, value * (1 - 2 * is_negative)
