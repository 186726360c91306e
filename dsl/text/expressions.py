"""Syntax trees to typed expressions."""

from __future__ import annotations

import math
from collections.abc import Iterable

from lark import Token

from .. import ir, ops
from ..build import literal
from ..types import BOOL, F32, I32, TYPES, Type
from ..validate import MAX_DEPTH
from .parser import TOO_DEEP, Document, Node, Syntax
from .syntax import CONSTANTS, PREFIXES, SYMBOLS

_BINARY = {symbol: op for op, symbol in SYMBOLS.items() if op not in PREFIXES}
_PREFIX = {SYMBOLS[op]: op for op in PREFIXES}
_MAX_DIGITS = 40


def is_token(node: Node | None, kind: str) -> bool:
    return isinstance(node, Token) and node.type == kind


class ExpressionReader:
    """Infers types from what has been declared so far. The validator checks the rest."""

    def __init__(self, document: Document) -> None:
        self.document, self.error = document, document.error
        self.variables: dict[str, Type] = {}
        self.arrays: dict[str, ir.ArrayDecl] = {}
        self.functions: dict[str, ir.Function] = {}
        self.depth = 0

    def name(self, node: Node) -> str:
        if not is_token(node, "NAME"):
            raise self.error(node, "expected a name")
        if node in CONSTANTS:
            raise self.error(node, f"{node} is a constant", f"as a name, write `{node}` in backticks")
        return str(node).strip("`")

    def type_named(self, node: Node) -> Type:
        if not isinstance(node, Token) or node not in TYPES:
            raise self.error(node, "expected a type such as f32")
        return TYPES[node]

    def string(self, node: Node) -> str:
        if not isinstance(node, Token) or node.type != "STRING":
            raise self.error(node, "expected a string")
        return self.document.string(node, node)

    def integer(self, node: Node) -> int:
        number = self._constant(node)
        if number is None or number.type is not I32:
            raise self.error(node, "expected an integer")
        return int(number.value)

    def literal(self, node: Node) -> ir.Literal:
        if (constant := self._constant(node)) is None:
            raise self.error(node, "expected a literal")
        return constant

    def array(self, node: Node) -> ir.ArrayDecl:
        if (name := self.name(node)) not in self.arrays:
            raise self.error(node, f"there is no array '{name}'")
        return self.arrays[name]

    def function(self, node: Node) -> ir.Function:
        if (name := str(node)[1:]) not in self.functions:
            raise self.error(
                node, f"no function '{name}' is defined before this", "a function can't call itself"
            )
        return self.functions[name]

    def element(self, node: Node) -> ir.Load:
        if not isinstance(node, Syntax) or node.data != "element":
            raise self.error(node, "expected an array element, as in a[i]")
        array = self.array(node.children[0])
        return ir.Load(array.name, self.exprs(node.children[1:]), array.element.computed)

    def arguments(self, call: Syntax, least: int, most: float) -> list[Node]:
        callee, *args = call.children
        if not least <= len(args) <= most:
            count = (
                least if least == most else f"{least} or more" if most == math.inf else f"{least} to {most}"
            )
            raise self.error(callee, f"{callee} takes {count} argument{'s' * (count != 1)}, not {len(args)}")
        return args

    def exprs(self, nodes: Iterable[Node]) -> tuple[ir.Expr, ...]:
        return tuple(map(self.expr, nodes))

    def expr(self, node: Node) -> ir.Expr:
        if (constant := self._constant(node)) is not None:
            return constant
        if isinstance(node, Token):
            return self._variable(node)
        self.descend(node)
        result: ir.Expr
        if node.data == "binary":
            left, symbol, right = node.children
            result = self._op(symbol, _BINARY[symbol], self.exprs((left, right)))
        elif node.data == "prefix":
            symbol, operand = node.children
            result = self._op(symbol, _PREFIX[symbol], (self.expr(operand),))
        else:
            result = self.element(node) if node.data == "element" else self._call(node)
        self.depth -= 1
        return result

    def descend(self, node: Node) -> None:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise self.error(node, TOO_DEEP)

    def _variable(self, token: Token) -> ir.Var:
        if token.type != "NAME":
            raise self.error(token, "expected a value")
        if (name := self.name(token)) in self.variables:
            return ir.Var(name, self.variables[name])
        if name in self.arrays:
            raise self.error(token, f"the array '{name}' needs an index")
        raise self.error(token, f"'{name}' is read before it is assigned")

    def _constant(self, node: Node) -> ir.Literal | None:
        """The literal that a node spells, with its sign. Whether an integer fits is left to the validator."""
        negated = isinstance(node, Syntax) and node.data == "prefix" and node.children[0] == "-"
        token = node.children[1] if isinstance(node, Syntax) and negated else node
        if not isinstance(token, Token):
            return None
        constant = self._number(token) if token.type == "NUMBER" else CONSTANTS.get(token)
        if constant is None or not negated:
            return constant
        return None if constant.type is BOOL else ir.Literal(-constant.value, constant.type)

    def _number(self, token: Token) -> ir.Literal:
        digits, _, suffix = token.partition("_")
        type = TYPES.get(suffix) if suffix else I32 if digits.isdigit() else F32
        if len(digits) > _MAX_DIGITS:
            raise self.error(token, f"a number has {_MAX_DIGITS} characters at most")
        if type is None or type.is_narrow:
            raise self.error(token, f"a number can't have the type '{suffix}'")
        if type.is_integer and digits.isdigit():
            return ir.Literal(int(digits), type)
        if type.is_integer or math.isinf((rounded := literal(float(digits), type)).value):
            raise self.error(token, f"{type} can't hold the literal {digits}")
        return rounded

    def _op(self, token: Token, name: str, args: tuple[ir.Expr, ...]) -> ir.Op:
        given = [arg.type for arg in args]
        if (result := ops.result_type(name, given)) is None:
            raise self.error(token, f"{name} does not take ({', '.join(map(str, given))})")
        return ir.Op(name, args, result)

    def _call(self, call: Syntax) -> ir.Expr:
        callee, *args = call.children
        name = callee.value
        if callee.type == "FUNCTION":
            function = self.function(callee)
            return ir.Call(function.name, self.exprs(args), function.results[0])
        if name in TYPES:
            return ir.Op("cast", self.exprs(self.arguments(call, 1, 1)), TYPES[name])
        if name in ops.CONVERSIONS:
            value, to = self.arguments(call, 2, 2)
            return ir.Op(name, (self.expr(value),), self.type_named(to))
        if name in ops.OPS:
            return self._op(callee, name, self.exprs(args))
        if name in ir.QUERIES:
            return ir.Query(name, self._axis(self.arguments(call, 0, 1)))
        if name in ("extent", "stride", "offset"):
            array, *axis = self.arguments(call, 1, 2)
            return ir.Dimension(name, self.array(array).name, self._axis(axis))
        if name.partition("_")[0] in ("atomic", "load", *ir.COLLECTIVES):
            hint = "an atomic, a collective or a run is a statement of its own, as in x = block_sum(y)"
        else:
            hint = f"call a function as @{name}(...)" if name in self.functions else ""
        raise self.error(callee, f"there is no operation '{name}'", hint)

    def _axis(self, given: list[Node]) -> int:
        return self.integer(given[0]) if given else 0
