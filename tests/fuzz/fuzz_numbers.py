"""The language's numbers, written from docs/language.md on Python's own, sharing nothing with the compiler.

Whatever has no single right answer raises `Undefined`.
"""

import math
import operator
import struct
from fractions import Fraction


class Undefined(Exception):
    """The program commits a fault, or devices may rightly disagree on its result."""


class Number:
    __slots__ = ("value",)
    is_float = False

    def __new__(cls, x):
        return cls.computed.of(cls.convert(plain(x)))

    @classmethod
    def of(cls, value):
        number = object.__new__(cls)
        number.value = value
        return number

    def __bool__(self):
        return bool(self.value)

    def __neg__(self):
        return self.of(-self.value) if self.is_float else self.result(-self.value)

    def __abs__(self):
        return -self if self.value < 0 else self


class Integer(Number):
    __slots__ = ()

    @classmethod
    def convert(cls, x):
        if isinstance(x, float):
            return 0 if math.isnan(x) else int(min(max(x, cls.low), cls.high))
        return (x - cls.low) % 2**cls.bits + cls.low

    @classmethod
    def result(cls, value):
        if cls.low and not cls.low <= value <= cls.high:
            raise Undefined("signed overflow")
        return cls.of(value if cls.low else value & cls.high)

    def __index__(self):
        return self.value

    def __invert__(self):
        return type(self)(~self.value)

    def __lshift__(self, count):
        return type(self)(self.value << plain(count) if 0 <= plain(count) < self.bits else 0)

    def __rshift__(self, count):
        return self.of(self.value >> (plain(count) if 0 <= plain(count) < self.bits else self.bits))

    def __rlshift__(self, literal):
        return type(self)(literal) << self

    def __rrshift__(self, literal):
        return type(self)(literal) >> self


class Float(Number):
    __slots__ = ()
    is_float = True

    @classmethod
    def convert(cls, x):
        if not x or not math.isfinite(x) or (abs(x) <= 64 and x * 4 % 1 == 0):
            return float(x)
        exponent = x.bit_length() if isinstance(x, int) else math.frexp(x)[1]
        if exponent < cls.least_exponent and cls.bits > 16:
            raise Undefined("a device may flush subnormals")
        unit = Fraction(2) ** (max(exponent, cls.least_exponent) - cls.precision)
        rounded = round(Fraction(x) / unit) * unit
        return math.copysign(math.inf if abs(rounded) >= 2 ** (3 - cls.least_exponent) else rounded, x)

    @classmethod
    def result(cls, value):
        return cls.of(exact(value))


def exact(value):
    """Numbers this coarse and this small add up exactly however they are grouped, or fused with a product."""
    if not abs(value) < 2**14 or value * 256 % 1:
        raise Undefined("float arithmetic that may round")
    return value


def plain(x):
    return x.value if isinstance(x, Number) else x


def _type(name, base, bits, computed=None, **facts):
    made = type(name, (base,), {"__slots__": (), "bits": bits, **facts})
    made.computed = computed or made
    return made


def _integer(name, computed=None):
    bits = int(name[1:])
    low = -(2 ** (bits - 1)) if name[0] == "i" else 0
    return _type(name, Integer, bits, computed, low=low, high=low + 2**bits - 1)


i32, u32, i64, u64 = map(_integer, ("i32", "u32", "i64", "u64"))
i8, u8, i16, u16 = (_integer(name, i32) for name in ("i8", "u8", "i16", "u16"))
f32 = _type("f32", Float, 32, precision=24, least_exponent=-125)
f64 = _type("f64", Float, 64, precision=53, least_exponent=-1021)
f16 = _type("f16", Float, 16, f32, precision=11, least_exponent=-13)
bf16 = _type("bf16", Float, 16, f32, precision=8, least_exponent=-125)
TYPES = {each.__name__: each for each in (i32, u32, i64, u64, i8, u8, i16, u16, f32, f64, f16, bf16)}


def meet(*operands):
    """The type that operands meet in, and their values in it. Literals and bools follow the others."""
    types = [type(x) for x in operands if isinstance(x, Number)]
    if not types:
        raise Undefined("no operand has a type")
    common = max(types, key=lambda each: (each.is_float, each.bits))
    return common, *(x.value if type(x) is common else common.convert(plain(x)) for x in operands)


def _define(name, function, compares=False):
    def method(a, b):
        common, x, y = (type(a), a.value, b.value) if type(a) is type(b) else meet(a, b)
        if compares:
            return function(x, y)
        return common.result(function(exact(x), exact(y)) if common.is_float else function(x, y))

    setattr(Number, f"__{name}__", method)
    if not compares:
        setattr(Number, f"__r{name}__", lambda a, b: method(b, a))


for _name in ("add", "sub", "mul", "and", "or", "xor", "pow", "truediv"):
    _define(_name, getattr(operator, f"__{_name}__"))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _define(_name, getattr(operator, _name), compares=True)
_define("floordiv", lambda a, b: a // b if b or isinstance(b, float) else 0)
_define("mod", lambda a, b: a % b if b or isinstance(b, float) else 0)


def _extreme(choose, keeps_nan):
    def extreme(*operands):
        common, *values = meet(*operands)
        numbers = [value for value in values if value == value]
        return common.of(math.nan if not numbers or (keeps_nan and numbers != values) else choose(numbers))

    return extreme


def _rounding(function):
    return lambda x: x.of(float(function(x.value))) if math.isfinite(x.value) else x


def _bits_of(x):
    return x.value % 2**x.bits


def _sign_of(x):
    if not abs(x.value) > 0:
        raise Undefined("the sign of a zero or a NaN")
    return math.copysign(1, x.value)


def _bitcast(x, to):
    if x.is_float:
        _sign_of(x)
        return to(int.from_bytes(struct.pack("<f" if x.bits == 32 else "<d", x.value), "little"))
    if to.is_float:
        data = _bits_of(x).to_bytes(x.bits // 8, "little")
        return to(*struct.unpack("<f" if x.bits == 32 else "<d", data))
    return to(x)


def _mulhi(a, b):
    common, x, y = meet(a, b)
    return common.of(x * y >> common.bits)


def _dot4_i8(a, b, total):
    return i32.result(sum(i8(a >> at).value * i8(b >> at).value for at in (0, 8, 16, 24)) + plain(total))


def _fmod(a, b):
    common, x, y = meet(a, b)
    return common.result(math.fmod(exact(x), exact(y)))


minimum, maximum = _extreme(min, keeps_nan=True), _extreme(max, keeps_nan=True)
MATHS = {
    "min": minimum,
    "max": maximum,
    "fmin": _extreme(min, keeps_nan=False),
    "fmax": _extreme(max, keeps_nan=False),
    "clamp": lambda x, low, high: minimum(maximum(x, low), high),
    **{each.__name__: _rounding(each) for each in (math.floor, math.ceil, math.trunc, round)},
    **{name: lambda x, name=name: getattr(math, name)(x.value) for name in ("isnan", "isinf", "isfinite")},
    "sign": lambda x: x if x != x else type(x)((x > 0) - (x < 0)),
    "copysign": lambda x, sign: x.of(math.copysign(x.value, _sign_of(sign))),
    "fma": lambda a, b, c: a * b + c,
    "fmod": _fmod,
    "bitcast": _bitcast,
    "popcount": lambda x: i32(_bits_of(x).bit_count()),
    "clz": lambda x: i32(x.bits - _bits_of(x).bit_length()),
    "ctz": lambda x: i32((x.value & -x.value).bit_length() - 1 if x else x.bits),
    "mulhi": _mulhi,
    "dot4_i8": _dot4_i8,
}
