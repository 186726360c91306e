"""The algebra that `simplify` applies. A rule gives a better form of an operation, or None.

No rule changes a float result, so NaN, infinity and the sign of zero all survive.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from .. import ir
from ..analysis.values import Values
from ..build import FALSE, TRUE, cast, integer_of, literal, negate, op
from ..types import BOOL

Rule = Callable[[ir.Op, Values], ir.Expr | None]
RULES: defaultdict[str, list[Rule]] = defaultdict(list)

# For each comparison, whether it holds when the left side is less, equal and greater.
_OUTCOMES = {
    "lt": (True, False, False),
    "le": (True, True, False),
    "eq": (False, True, False),
    "ne": (True, False, True),
    "ge": (False, True, True),
    "gt": (False, False, True),
}
_RIGHT_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "bitor": 0, "bitxor": 0, "floordiv": 1, "quot": 1}
_RIGHT_IDENTITY |= dict.fromkeys(("shl", "shr", "shl_in_range", "shr_in_range"), 0)


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for name in names:
            RULES[name].append(rule)
        return rule

    return register


@_rule(*_RIGHT_IDENTITY)
def drop_identity(node: ir.Op, values: Values) -> ir.Expr | None:
    """x + 0 is x, for integers; x - 0 and x * 1 are x for floats too, even for -0.0."""
    left, right = node.args
    if node.type is BOOL or (node.type.is_float and node.op not in ("sub", "mul")):
        return None
    identity = literal(_RIGHT_IDENTITY[node.op], node.type)
    if right == identity:
        return left
    return right if left == identity and node.op in ("add", "mul", "bitor", "bitxor") else None


@_rule("add", "sub")
def merge_constants(node: ir.Op, values: Values) -> ir.Expr | None:
    """(x + a) + b is x + (a + b), if a + b fits."""
    inner, outer = node.args[0], integer_of(node.args[1])
    if (
        outer is None
        or not isinstance(inner, ir.Op)
        or inner.op not in ("add", "sub")
        or not node.type.is_signed
    ):
        return None
    if (first := integer_of(inner.args[1])) is None:
        return None
    total = (first if inner.op == "add" else -first) + (outer if node.op == "add" else -outer)
    if abs(total) > node.type.bounds[1]:
        return None
    return op("add" if total >= 0 else "sub", inner.args[0], abs(total))


@_rule(*_OUTCOMES)
def decide_comparison(node: ir.Op, values: Values) -> ir.Expr | None:
    """A comparison of integers is known if it comes out the same for all that their ranges allow."""
    if not node.args[0].type.is_integer:
        return None
    a, b = (values.range(arg) for arg in node.args)
    possible = a.low < b.high, a.low <= b.high and b.low <= a.high, a.high > b.low
    if node.args[0] == node.args[1]:
        possible = False, True, False
    outcomes = {holds for holds, can in zip(_OUTCOMES[node.op], possible, strict=True) if can}
    return literal(outcomes.pop(), BOOL) if len(outcomes) == 1 else None


@_rule("and", "or")
def drop_known_condition(node: ir.Op, values: Values) -> ir.Expr | None:
    neutral = TRUE if node.op == "and" else FALSE
    for known, other in (node.args, node.args[::-1]):
        if isinstance(known, ir.Literal):
            return other if known == neutral else known
    return None


@_rule("not")
def push_negation(node: ir.Op, values: Values) -> ir.Expr | None:
    negated = negate(node.args[0])
    return None if negated == node else negated


@_rule("select")
def take_known_arm(node: ir.Op, values: Values) -> ir.Expr | None:
    test, first, second = node.args
    if isinstance(test, ir.Literal) or first == second:
        return second if test == FALSE else first
    return test if (first, second) == (TRUE, FALSE) else None


@_rule("floordiv", "mod", "quot", "rem")
def divide_by_power_of_two(node: ir.Op, values: Values) -> ir.Expr | None:
    """Python's division floors, so shifts and masks are right for negative dividends too."""
    divisor = integer_of(node.args[1])
    if divisor is None or divisor <= 0 or divisor & (divisor - 1):
        return None
    if node.op in ("mod", "rem"):
        return op("bitand", node.args[0], divisor - 1)
    return op("shr_in_range", node.args[0], divisor.bit_length() - 1)


@_rule("floordiv", "mod")
def divide_without_fixups(node: ir.Op, values: Values) -> ir.Expr | None:
    """Hardware division is Python's if the dividend is not negative and the divisor is positive."""
    if not node.type.is_integer:
        return None
    if integer_of(node.args[1]) == 0:
        return node.args[1]
    if values.range(node.args[0]).low >= 0 and values.range(node.args[1]).low > 0:
        return op("quot" if node.op == "floordiv" else "rem", *node.args)
    return None


@_rule("shl", "shr")
def shift_without_fixups(node: ir.Op, values: Values) -> ir.Expr | None:
    count, top = values.range(node.args[1]), node.type.bits - 1
    if count.within(0, top):
        return op(f"{node.op}_in_range", *node.args)
    if count.low > top or count.high < 0:
        keeps_sign = node.op == "shr" and node.type.is_signed
        return op("shr_in_range", node.args[0], top) if keeps_sign else literal(0, node.type)
    return None


@_rule("shr_in_range")
def drop_bits_shifted_out(node: ir.Op, values: Values) -> ir.Expr | None:
    """(4 * x + 3) >> 2 is (4 * x) >> 2, so the lanes of a run share what depends only on the run."""
    total, count = values.resolve(node.args[0]), integer_of(node.args[1])
    if count is None or not isinstance(total, ir.Op) or total.op != "add":
        return None
    base, extra = total.args[0], integer_of(total.args[1])
    if extra is None or not 0 <= extra < min(1 << count, values.range(base).multiple):
        return None
    return op("shr_in_range", base, node.args[1])


@_rule("bitand")
def drop_redundant_mask(node: ir.Op, values: Values) -> ir.Expr | None:
    """x & mask is x if the mask has every bit that x can have."""
    if (mask := integer_of(node.args[1])) is None:
        return None
    known = values.range(node.args[0])
    possible = (2 ** known.high.bit_length() - 1 if known.low >= 0 else -1) & -known.multiple
    return node.args[0] if possible & ~mask == 0 else None


@_rule("min", "max")
def take_known_extreme(node: ir.Op, values: Values) -> ir.Expr | None:
    if node.type.is_integer:
        for lesser, greater in (node.args, node.args[::-1]):
            if values.range(lesser).high <= values.range(greater).low:
                return lesser if node.op == "min" else greater
    return None


@_rule("abs")
def drop_abs(node: ir.Op, values: Values) -> ir.Expr | None:
    return node.args[0] if node.type.is_integer and values.range(node.args[0]).low >= 0 else None


@_rule("clamp")
def expand_clamp(node: ir.Op, values: Values) -> ir.Expr | None:
    """No target's own clamp agrees with ours on NaN and on crossed bounds."""
    value, low, high = node.args
    return op("min", op("max", value, low), high)


@_rule("cast", "bitcast")
def undo_conversion(node: ir.Op, values: Values) -> ir.Expr | None:
    """A conversion that loses nothing, and then its inverse, is no conversion."""
    (inner,) = node.args
    if inner.type is node.type:
        return inner
    if node.type is BOOL:
        return op("ne", inner, 0)
    if node.op == "bitcast" and inner.type.is_integer and node.type.is_integer:
        return cast(inner, node.type)
    if not isinstance(inner, ir.Op) or inner.op != node.op or inner.args[0].type is not node.type:
        return None
    lossless = node.op == "bitcast" or (
        node.type.is_integer and inner.type.is_integer and inner.type.size >= node.type.size
    )
    return inner.args[0] if lossless else None
