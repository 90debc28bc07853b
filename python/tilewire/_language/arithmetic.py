"""Element-wise functions. Operands are promoted to one dtype and broadcast to one shape."""

from __future__ import annotations

from typing import Any

from tilewire._enums import RoundingMode
from tilewire._errors import TileTypeError
from tilewire._language import expect
from tilewire._language.tracing import arithmetic_builtin, builder
from tilewire._language.values import Tile, TileLike, constant_of, wrap


def _unary(code: str, x: object, **options: object) -> Tile:
    return wrap(builder().unary(code, expect.tile(x, "x"), expect.float_options(**options)))


def _binary(code: str, x: object, y: object, **options: object) -> Tile:
    operands = expect.tile(x, "x"), expect.tile(y, "y")
    return wrap(builder().binary(code, *operands, expect.float_options(**options)))


def _wrapping(code: str, x: object, y: object) -> Tile:
    return Tile(builder().wrapping(code, expect.tile(x, "x"), expect.tile(y, "y")))


def _compare(how: str, x: object, y: object) -> Tile:
    return wrap(builder().compare(how, expect.tile(x, "x"), expect.tile(y, "y")))


@arithmetic_builtin
def add(
    x: TileLike,
    y: TileLike,
    /,
    *,
    rounding_mode: RoundingMode | None = None,
    flush_to_zero: bool = False,
) -> Tile:
    """`x + y`. Integers wrap at run time; typed constants that overflow are an error."""
    return _binary("add", x, y, rounding_mode=rounding_mode, flush_to_zero=flush_to_zero)


@arithmetic_builtin
def sub(
    x: TileLike,
    y: TileLike,
    /,
    *,
    rounding_mode: RoundingMode | None = None,
    flush_to_zero: bool = False,
) -> Tile:
    """`x - y`. Integers overflow as in `add`."""
    return _binary("sub", x, y, rounding_mode=rounding_mode, flush_to_zero=flush_to_zero)


@arithmetic_builtin
def mul(
    x: TileLike,
    y: TileLike,
    /,
    *,
    rounding_mode: RoundingMode | None = None,
    flush_to_zero: bool = False,
) -> Tile:
    """`x * y`. Integers overflow as in `add`."""
    return _binary("mul", x, y, rounding_mode=rounding_mode, flush_to_zero=flush_to_zero)


@arithmetic_builtin
def wrapping_add(x: TileLike, y: TileLike, /) -> Tile:
    """`x + y` modulo the range of their one integer dtype, for constants too.

    Nothing is promoted. One operand may be a loose constant, which is reduced into that dtype.
    """
    return _wrapping("add", x, y)


@arithmetic_builtin
def wrapping_sub(x: TileLike, y: TileLike, /) -> Tile:
    """`x - y`, by the rules of `wrapping_add`."""
    return _wrapping("sub", x, y)


@arithmetic_builtin
def wrapping_mul(x: TileLike, y: TileLike, /) -> Tile:
    """`x * y`, by the rules of `wrapping_add`."""
    return _wrapping("mul", x, y)


@arithmetic_builtin
def truediv(
    x: TileLike,
    y: TileLike,
    /,
    *,
    rounding_mode: RoundingMode | None = None,
    flush_to_zero: bool = False,
) -> Tile:
    """`x / y`. Integers and booleans give float32."""
    return _binary("div", x, y, rounding_mode=rounding_mode, flush_to_zero=flush_to_zero)


@arithmetic_builtin
def floordiv(x: TileLike, y: TileLike, /) -> Tile:
    """`x // y`, rounded toward minus infinity."""
    return _binary("floordiv", x, y)


@arithmetic_builtin
def mod(x: TileLike, y: TileLike, /) -> Tile:
    """`x % y`, which takes the sign of `y`."""
    return _binary("mod", x, y)


@arithmetic_builtin
def pow(x: TileLike, y: TileLike, /) -> Tile:
    """`x ** y`. A float raised to an integer keeps its dtype."""
    return _binary("pow", x, y)


@arithmetic_builtin
def minimum(
    x: TileLike, y: TileLike, /, *, flush_to_zero: bool = False, propagate_nan: bool = False
) -> Tile:
    """The lesser of each pair. A NaN loses to a number unless `propagate_nan`."""
    return _binary("min", x, y, flush_to_zero=flush_to_zero, propagate_nan=propagate_nan)


@arithmetic_builtin
def maximum(
    x: TileLike, y: TileLike, /, *, flush_to_zero: bool = False, propagate_nan: bool = False
) -> Tile:
    """The greater of each pair. A NaN loses to a number unless `propagate_nan`."""
    return _binary("max", x, y, flush_to_zero=flush_to_zero, propagate_nan=propagate_nan)


@arithmetic_builtin
def bitwise_and(x: TileLike, y: TileLike, /) -> Tile:
    """`x & y`, for integers or booleans of one dtype."""
    return _binary("and", x, y)


@arithmetic_builtin
def bitwise_or(x: TileLike, y: TileLike, /) -> Tile:
    """`x | y`, for integers or booleans of one dtype."""
    return _binary("or", x, y)


@arithmetic_builtin
def bitwise_xor(x: TileLike, y: TileLike, /) -> Tile:
    """`x ^ y`, for integers or booleans of one dtype."""
    return _binary("xor", x, y)


@arithmetic_builtin
def bitwise_lshift(x: TileLike, y: TileLike, /) -> Tile:
    """`x << y`."""
    return _binary("shl", x, y)


@arithmetic_builtin
def bitwise_rshift(x: TileLike, y: TileLike, /) -> Tile:
    """`x >> y`, which keeps the sign of a signed integer."""
    return _binary("shr", x, y)


@arithmetic_builtin
def atan2(x1: TileLike, x2: TileLike, /) -> Tile:
    """The angle of the point `(x2, x1)`, in radians from -pi to pi."""
    return _binary("atan2", x1, x2)


@arithmetic_builtin
def divmod(x: TileLike, y: TileLike, /) -> tuple[Tile, Tile]:
    """`(x // y, x % y)`, for integers."""
    quotient = floordiv(x, y)
    if isinstance(quotient, Tile) and "float" in quotient.dtype.name:
        raise TileTypeError(f"divmod() needs integers, but got {quotient.dtype}; use // and %")
    return quotient, mod(x, y)


def ceiling_division(x: TileLike, y: TileLike, /) -> Tile:
    """`cdiv` as kernels call it."""
    return _binary("ceildiv", x, y)


def cdiv(x: Any, y: Any, /) -> Any:
    """`x / y` rounded toward plus infinity. It also works outside a kernel, to size a grid."""
    return ceiling_division(x, y) if isinstance(x, Tile) or isinstance(y, Tile) else -(-x // y)


@arithmetic_builtin
def equal(x: TileLike, y: TileLike, /) -> Tile:
    """`x == y`."""
    return _compare("eq", x, y)


@arithmetic_builtin
def not_equal(x: TileLike, y: TileLike, /) -> Tile:
    """`x != y`, the one comparison that holds for a NaN."""
    return _compare("ne", x, y)


@arithmetic_builtin
def less(x: TileLike, y: TileLike, /) -> Tile:
    """`x < y`."""
    return _compare("lt", x, y)


@arithmetic_builtin
def less_equal(x: TileLike, y: TileLike, /) -> Tile:
    """`x <= y`."""
    return _compare("le", x, y)


@arithmetic_builtin
def greater(x: TileLike, y: TileLike, /) -> Tile:
    """`x > y`."""
    return _compare("gt", x, y)


@arithmetic_builtin
def greater_equal(x: TileLike, y: TileLike, /) -> Tile:
    """`x >= y`."""
    return _compare("ge", x, y)


@arithmetic_builtin
def abs(x: TileLike, /) -> Tile:
    """The magnitude."""
    return _unary("abs", x)


@arithmetic_builtin
def negative(x: TileLike, /) -> Tile:
    """`-x`, except that a typed constant wraps. A boolean becomes int32."""
    if isinstance(x, Tile) and type(constant_of(x)) is int:
        return wrapping_sub(0, x)
    return unary_minus(x)


def unary_minus(x: TileLike, /) -> Tile:
    """The operator."""
    return _unary("neg", x)


@arithmetic_builtin
def bitwise_not(x: TileLike, /) -> Tile:
    """`~x`, which is logical for a boolean tile."""
    return _unary("not", x)


@arithmetic_builtin
def isnan(x: TileLike, /) -> Tile:
    """Whether each float is a NaN."""
    return _unary("isnan", x)


@arithmetic_builtin
def floor(x: TileLike, /) -> Tile:
    """Rounds floats down to whole numbers."""
    return _unary("floor", x)


@arithmetic_builtin
def ceil(x: TileLike, /) -> Tile:
    """Rounds floats up to whole numbers."""
    return _unary("ceil", x)


@arithmetic_builtin
def exp(x: TileLike, /, *, rounding_mode: RoundingMode | None = None) -> Tile:
    """`e ** x`. `RoundingMode.APPROX` trades accuracy for speed."""
    return _unary("exp", x, rounding_mode=rounding_mode)


@arithmetic_builtin
def exp2(x: TileLike, /, *, flush_to_zero: bool = False) -> Tile:
    """`2 ** x`."""
    return _unary("exp2", x, flush_to_zero=flush_to_zero)


@arithmetic_builtin
def log(x: TileLike, /) -> Tile:
    """The natural logarithm."""
    return _unary("log", x)


@arithmetic_builtin
def log2(x: TileLike, /) -> Tile:
    """The logarithm to base 2."""
    return _unary("log2", x)


@arithmetic_builtin
def sqrt(
    x: TileLike, /, *, rounding_mode: RoundingMode | None = None, flush_to_zero: bool = False
) -> Tile:
    """The square root."""
    return _unary("sqrt", x, rounding_mode=rounding_mode, flush_to_zero=flush_to_zero)


@arithmetic_builtin
def rsqrt(x: TileLike, /, *, flush_to_zero: bool = False) -> Tile:
    """`1 / sqrt(x)`."""
    return _unary("rsqrt", x, flush_to_zero=flush_to_zero)


@arithmetic_builtin
def sin(x: TileLike, /) -> Tile:
    """The sine of an angle in radians."""
    return _unary("sin", x)


@arithmetic_builtin
def cos(x: TileLike, /) -> Tile:
    """The cosine of an angle in radians."""
    return _unary("cos", x)


@arithmetic_builtin
def tan(x: TileLike, /) -> Tile:
    """The tangent of an angle in radians."""
    return _unary("tan", x)


@arithmetic_builtin
def sinh(x: TileLike, /) -> Tile:
    """The hyperbolic sine."""
    return _unary("sinh", x)


@arithmetic_builtin
def cosh(x: TileLike, /) -> Tile:
    """The hyperbolic cosine."""
    return _unary("cosh", x)


@arithmetic_builtin
def tanh(x: TileLike, /, *, rounding_mode: RoundingMode | None = None) -> Tile:
    """The hyperbolic tangent. `RoundingMode.APPROX` trades accuracy for speed."""
    return _unary("tanh", x, rounding_mode=rounding_mode)


@arithmetic_builtin
def where(cond: TileLike, x: TileLike, y: TileLike, /) -> Tile:
    """`x` where `cond` is true, and `y` elsewhere."""
    return Tile(
        builder().where(expect.tile(cond, "cond"), expect.tile(x, "x"), expect.tile(y, "y"))
    )


@arithmetic_builtin
def assume_divisible_by(x: TileLike, divisor: int) -> Tile:
    """The integer scalar `x`, with a promise to the compiler that `divisor` divides it."""
    promised = builder().assume_divisible_by(
        expect.tile(x, "x"), expect.integer(divisor, "divisor")
    )
    return wrap(promised)
