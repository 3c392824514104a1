"""A number as it was written, and when two are equal."""

import struct
from dataclasses import dataclass, replace
from fractions import Fraction

from .units import Unit, conversion

# `sandbox/maths.py` cannot import this module, and repeats the rules for rounding and for float noise for
# the decimals in a formula. Change them together.
ROUNDED_DIGITS = 6
"""A decimal with this many significant digits may stand for a value whose digits never end."""

_ENDLESS_DIGITS = 10
"""A decimal with this many significant digits was cut short by the program that wrote it."""

_FLOAT_DIGITS = range(15, 18)
"""A decimal with this many significant digits is a printed float, whose last digits may be noise."""


@dataclass(frozen=True)
class Quantity:
    """A number's exact value, with what its spelling says of its precision and its unit."""

    value: Fraction
    digits: int = 0
    """The significant digits of a decimal. 0 for an integer, a fraction or a repeating decimal."""
    rounding: Fraction = Fraction(0)
    """How far a value can be from this decimal, and still be written as it."""
    is_percent: bool = False
    unit: Unit | None = None

    def times(self, factor: Fraction | int) -> "Quantity":
        """This quantity multiplied by `factor`."""
        return replace(self, value=self.value * factor, rounding=self.rounding * abs(factor))


def are_equal(given: Quantity, expected: Quantity) -> bool:
    """Whether two quantities are the same. 50% equals both 50 and 0.5, as data sets store it either way."""
    if (factor := conversion(given.unit, expected.unit)) is None:
        return False
    if factor != 1:
        given = given.times(factor)
    if _have_one_value(given, expected):
        return True
    if given.is_percent == expected.is_percent:
        return False
    percent, plain = (given, expected) if given.is_percent else (expected, given)
    return _have_one_value(percent.times(Fraction(1, 100)), plain)


def _have_one_value(first: Quantity, second: Quantity) -> bool:
    if first.value == second.value:
        return True
    return _stands_for(first, second) or _stands_for(second, first)


def _stands_for(decimal: Quantity, other: Quantity) -> bool:
    if decimal.digits < ROUNDED_DIGITS:
        return False
    distance = abs(decimal.value - other.value)
    if decimal.digits in _FLOAT_DIGITS and distance <= _float_noise(decimal.value):
        return True
    return distance <= decimal.rounding and _is_endless(other)


def _float_noise(value: Fraction) -> Fraction:
    if 1e-30 < abs(value) < 1e5 and struct.unpack("f", struct.pack("f", value))[0] == float(value):
        return abs(value) / 2**24  # It came from a column of 32-bit floats.
    return min(abs(value) / 10**12, Fraction(1, 10**6))


def _is_endless(quantity: Quantity) -> bool:
    if quantity.digits:
        return quantity.digits >= _ENDLESS_DIGITS and quantity.rounding < Fraction(1, 10**6)
    denominator = quantity.value.denominator
    return pow(10, denominator.bit_length(), denominator) != 0
