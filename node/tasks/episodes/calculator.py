"""builtin:calculator. It works on exact fractions, and runs no code."""

import ast
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from .messages import ToolError

_MAX_CHARACTERS, _MAX_BITS = 1000, 10_000


def calculator(expression: str) -> str:
    """Work out an arithmetic expression, such as 2 * (3 + 4)."""
    if len(expression) > _MAX_CHARACTERS:
        raise ToolError(f"the expression is over {_MAX_CHARACTERS} characters")
    plain = expression.strip().replace("^", "**").replace("\u00d7", "*").replace("÷", "/")
    try:
        value = _value(ast.parse(plain, mode="eval").body)
        return str(value) if value.denominator == 1 else f"{float(value):.12g}"
    except ZeroDivisionError:
        raise ToolError("division by zero") from None
    except OverflowError:
        raise ToolError("the result is too large") from None
    except (SyntaxError, ValueError, TypeError, KeyError, RecursionError, MemoryError):
        raise ToolError(f"use numbers, + - * / // % ^, brackets and {', '.join(_FUNCTIONS)}") from None


def _power(base: Fraction, exponent: Fraction) -> Any:
    if (_bits(base) - 1) * abs(exponent) > _MAX_BITS:
        raise OverflowError
    return base**exponent


def _round(value: Fraction, places: Fraction = Fraction()) -> Fraction:
    return round(value, int(max(min(places, 100), -100)))


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sqrt": math.sqrt,
    "abs": abs,
    "round": _round,
    "min": min,
    "max": max,
}


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int() | float() as number):
            value = str(number)
        case ast.UnaryOp(sign, operand):
            value = _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left, sign, right):
            value = _OPERATORS[type(sign)](_value(left), _value(right))
        case ast.Call(ast.Name(name), arguments, []):
            value = _FUNCTIONS[name](*map(_value, arguments))
        case _:
            raise ValueError
    if _bits(value := Fraction(value)) > _MAX_BITS:
        raise OverflowError
    return value


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())
