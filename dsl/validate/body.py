"""Checks on statements and expressions."""

from __future__ import annotations

import typing
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .. import ir, ops
from ..analysis.usage import falls_through, is_endless
from ..errors import error_class
from ..limits import MAX_NESTING, MAX_STAGES, MAX_TILE_EXTENT
from ..types import BOOL, I32, U32, Type
from .checker import Checker, listed, within

# Blocks, expressions and calls inside one another, counted together. This leaves passes room above the
# limit on source, and keeps their recursion within Python's own limit.
MAX_DEPTH = MAX_NESTING * 3 // 2
RUN_LENGTHS = (2, 4, 8, 16)
MAX_RUN_BYTES = 16

_GRID_QUERIES = ("global_id", "block_id", "grid_size")
_PURE = (ir.Assign, ir.If, ir.For, ir.While, ir.Break, ir.Continue, ir.Return)
# Sets of variables are bit masks. Where control can't arrive, every variable counts as assigned.
_UNREACHABLE = -1


def _types(exprs: Iterable[ir.Expr]) -> tuple[Type, ...]:
    return tuple([expr.type for expr in exprs])


def _converts(name: str, source: Type, to: Type) -> bool:
    if name == "bitcast":
        return BOOL not in (source, to) and source.size == to.size
    return name == "cast" or (source.is_float and to.is_integer)


@dataclass(frozen=True)
class Callee:
    function: ir.Function
    height: int


@dataclass(slots=True)
class _Variable:
    type: Type
    bit: int
    role: typing.Literal["parameter", "loop counter", "variable"]
    in_scope: bool = True


class Body(Checker):
    """Checks the code of the kernel or of one function, in one walk."""

    def __init__(
        self,
        kernel: ir.Kernel,
        arrays: dict[str, ir.ArrayDecl],
        callees: dict[str, Callee],
        function: ir.Function | None,
    ) -> None:
        super().__init__(kernel)
        self._arrays, self._callees, self._function = arrays, callees, function
        self._variables: dict[str, _Variable] = {}
        self._assigned = 0
        # For each enclosing loop, what is assigned at all of its breaks so far.
        self._at_breaks: list[int] = []
        self._in_debug = False
        self._depth = self.height = 0

    def check(self) -> None:
        function = self._function
        if function and function.span.line:
            self.span = function.span
        for param in function.params if function else self.kernel.scalars:
            if param.name in self._variables:
                raise self.error(f"'{param.name}' is declared twice")
            self._declare(param).role = "parameter"
        if function is None:
            return self._block(self.kernel.body)
        if not function.results:
            raise self.error(f"the function '{function.name}' needs a result")
        for result in function.results:
            self.computed(result)
        self._block(function.body)
        if falls_through(function.body):
            raise self.error(f"the function '{function.name}' can end without returning a value")

    def _reach(self, depth: int) -> None:
        if depth > self.height:
            self.height = depth
            if depth > MAX_DEPTH:
                raise self.error(f"this is nested deeper than the limit of {MAX_DEPTH}")

    def _expect(self, what: str, exprs: Sequence[ir.Expr], wanted: tuple[Type, ...]) -> None:
        given = _types(exprs)
        if len(given) == len(wanted) == 1 and given != wanted:
            raise self.error(f"{what} must be {wanted[0]}, not {given[0]}")
        if given != wanted:
            raise self.error(f"{what} must be {listed(wanted)}, not {listed(given)}")

    def _cooperative(self, what: str) -> None:
        if not self.kernel.cooperative:
            raise self.error(f"{what} needs a cooperative kernel")

    def _impure(self, what: str) -> None:
        if self._function:
            raise self.error(f"the function '{self._function.name}' must be pure, so it can't use {what}")

    # Variables

    def _declare(self, var: ir.Var) -> _Variable:
        self.name(var.name)
        self.computed(var.type)
        self._variables[var.name] = variable = _Variable(var.type, len(self._variables), "variable")
        self._assigned |= 1 << variable.bit
        return variable

    def _write(self, *variables: ir.Var) -> None:
        if len({var.name for var in variables}) < len(variables):
            raise self.error("this assigns one variable twice")
        for var in variables:
            known = self._variables.get(var.name) or self._declare(var)
            if known.role != "variable":
                raise self.error(f"the {known.role} '{var.name}' can't be assigned")
            if known.type is not var.type:
                raise self.error(f"'{var.name}' is {var.type} here, but {known.type} before")
            self._assigned |= 1 << known.bit

    def _read(self, var: ir.Var) -> None:
        known = self._variables.get(var.name)
        if known and not known.in_scope:
            raise self.error(f"the loop counter '{var.name}' is read outside its loop")
        if known is None or not self._assigned >> known.bit & 1:
            raise self.error(f"'{var.name}' may be read before it is assigned")
        if known.type is not var.type:
            raise self.error(f"'{var.name}' is {var.type} here, but {known.type} before")

    # Expressions

    def _operands(self, *exprs: ir.Expr) -> None:
        for expr in exprs:
            self._expr(expr, self._depth + 1, False)

    def _expr(self, expr: ir.Expr, depth: int, in_arm: bool) -> None:
        self._reach(depth)
        if isinstance(expr, ir.Var):
            return self._read(expr)
        if isinstance(expr, ir.Literal):
            return self.literal(expr)
        if isinstance(expr, ir.Op):
            for position, arg in enumerate(expr.args):
                self._expr(arg, depth + 1, in_arm or (position > 0 and expr.op == "select"))
            what, result = expr.op, self._op(expr)
        elif isinstance(expr, ir.Load | ir.Call):
            if in_arm:
                raise self.error("an arm of select can't hold a load or a call", "use `if`")
            for arg in expr.args:
                self._expr(arg, depth + 1, False)
            if isinstance(expr, ir.Call):
                what, result = expr.function, self._call(expr, depth)
            else:
                what, result = f"a load from '{expr.array}'", self._access(expr.array, expr.args)
        elif isinstance(expr, ir.Query):
            what, result = expr.what, self._query(expr)
        elif isinstance(expr, ir.Dimension):
            what, result = expr.what, self._dimension(expr)
        else:
            raise self.error(f"{type(expr).__name__} is not an expression")
        if expr.type is not result:
            raise self.error(f"{what} gives {result}, not {expr.type}")

    def _op(self, node: ir.Op) -> Type:
        if node.op not in ops.OPS:
            raise self.error(f"there is no operation '{node.op}'")
        given = _types(node.args)
        if node.op in ops.CONVERSIONS:
            self.computed(node.type)
            if len(given) != 1 or not _converts(node.op, given[0], node.type):
                raise self.error(f"{node.op} does not turn {listed(given)} into {node.type}")
            return node.type
        if (result := ops.result_type(node.op, given)) is None:
            raise self.error(f"{node.op} does not take {listed(given)}")
        return result

    def _callee(self, name: str, depth: int) -> ir.Function:
        if name not in self._callees:
            raise self.error(f"no function '{name}' is defined before this", "a function can't call itself")
        self._reach(depth + self._callees[name].height)
        return self._callees[name].function

    def _call(self, call: ir.Call, depth: int) -> Type:
        function = self._callee(call.function, depth)
        if len(function.results) != 1:
            raise self.error(f"'{function.name}' has several results, so it can only be a combiner")
        self._expect(f"the arguments of '{function.name}'", call.args, _types(function.params))
        return function.results[0]

    def _query(self, query: ir.Query) -> Type:
        kernel, what = self.kernel, query.what
        if what not in ir.QUERIES:
            raise self.error(f"there is no query '{what}'")
        self._impure(what)
        if what not in ("global_id", "grid_size"):
            self._cooperative(what)
        if what in ir.COORDINATES:
            if kernel.flat or not within(query.axis, 2, MAX_TILE_EXTENT):
                raise self.error(f"{what} takes an extent from 2 to {MAX_TILE_EXTENT}, before flattening")
            return I32
        rank = kernel.grid_rank if what in _GRID_QUERIES else len(kernel.block) if what == "thread_id" else 1
        if what == "global_id" and kernel.cooperative:
            rank = min(rank, len(kernel.block))
        if not within(query.axis, 0, rank - 1):
            raise self.error(f"{what} takes an axis from 0 to {rank - 1} here, not {query.axis}")
        return I32

    def _array(self, name: str) -> ir.ArrayDecl:
        self._impure("arrays")
        if name not in self._arrays:
            raise self.error(f"there is no array '{name}'")
        return self._arrays[name]

    def _dimension(self, node: ir.Dimension) -> Type:
        array = self._array(node.array)
        if node.what not in ("extent", "stride", "offset"):
            raise self.error(f"an array has no '{node.what}'")
        if array.space != "global":
            raise self.error(f"{node.what} needs a global array, and '{array.name}' is {array.space}")
        rank = len(array.shape)
        low, high = (0, 0) if node.what == "offset" else (-rank if array.any_rank else 0, rank - 1)
        if not within(node.axis, low, high):
            raise self.error(f"'{array.name}' has no {node.what} on axis {node.axis}")
        return I32

    def _access(self, name: str, indices: Sequence[ir.Expr]) -> Type:
        """Returns the type of the values that go in and out."""
        array = self._array(name)
        if array.any_rank:
            raise self.error(f"'{name}' has any rank, so it can't be indexed")
        self._expect(
            f"the index of '{name}'", indices, (I32,) * (1 if self.kernel.flat else len(array.shape))
        )
        return array.element.computed

    # Statements

    def _block(self, block: ir.Block) -> None:
        if not isinstance(block, tuple):
            raise self.error(f"a block must be a tuple, not {type(block).__name__}")
        outer = self.span
        self._depth += 1
        self._reach(self._depth)
        for stmt in block:
            if (rule := _RULES.get(type(stmt))) is None:
                raise self.error(f"{type(stmt).__name__} is not a statement")
            self.span = stmt.span if stmt.span.line else outer
            if not isinstance(stmt, _PURE):
                self._impure(f"a {type(stmt).__name__} statement")
            rule(self, stmt)
        self._depth -= 1
        self.span = outer

    def _assign(self, stmt: ir.Assign) -> None:
        self._operands(stmt.value)
        self._write(stmt.var)
        self._expect(f"the value of '{stmt.var.name}'", (stmt.value,), (stmt.var.type,))

    def _store(self, stmt: ir.Store) -> None:
        self._operands(stmt.value, *stmt.indices)
        element = self._access(stmt.array, stmt.indices)
        self._expect(f"a value stored in '{stmt.array}'", (stmt.value,), (element,))

    def _run(self, name: str, index: ir.Expr, values: Sequence[ir.Expr]) -> None:
        if not self.kernel.flat:
            raise self.error("a run of elements needs a flat kernel")
        self._operands(index)
        element = self._access(name, (index,))
        if len(values) not in RUN_LENGTHS or len(values) * self._arrays[name].element.size > MAX_RUN_BYTES:
            raise self.error(f"a run has 2, 4, 8 or 16 elements, and {MAX_RUN_BYTES} bytes at most")
        self._expect(f"a run of '{name}'", values, (element,) * len(values))

    def _load_run(self, stmt: ir.LoadRun) -> None:
        self._run(stmt.array, stmt.index, stmt.results)
        self._write(*stmt.results)

    def _store_run(self, stmt: ir.StoreRun) -> None:
        self._operands(*stmt.values)
        self._run(stmt.array, stmt.index, stmt.values)

    def _clear(self, stmt: ir.Clear) -> None:
        if (space := self._array(stmt.array).space) != "local":
            raise self.error(f"only a local array can be cleared, and '{stmt.array}' is {space}")

    def _atomic(self, stmt: ir.Atomic) -> None:
        if stmt.op not in ir.ATOMICS:
            raise self.error(f"there is no atomic '{stmt.op}'")
        self._operands(*stmt.indices, *stmt.args)
        self._access(stmt.array, stmt.indices)
        array, what = self._arrays[stmt.array], f"atomic {stmt.op}"
        element = array.element
        if (
            array.space == "local"
            or element.is_narrow
            or (element.is_float and stmt.op not in ir.FLOAT_ATOMICS)
        ):
            raise self.error(f"{what} does not work on a {array.space} array of {element}")
        count = 2 if stmt.op == "compare_exchange" else 1
        self._expect(f"the operands of {what}", stmt.args, (element,) * count)
        if stmt.results:
            self._expect(f"the result of {what}", stmt.results, (element,))
        self._write(*stmt.results)

    def _collective(self, stmt: ir.Collective) -> None:
        what = f"{stmt.scope} {stmt.op}"
        if stmt.op not in ir.COLLECTIVES.get(stmt.scope, ()):
            raise self.error(f"there is no collective '{what}'")
        self._cooperative(what)
        self._operands(*stmt.args)
        results = given = _types(stmt.args)
        if stmt.op == "ballot":
            fits, results = given == (BOOL,), (U32,)
        elif stmt.op in ("broadcast", "shuffle"):
            fits, results = len(given) > 1 and given[-1] is I32, given[:-1]
        elif stmt.op in ("reduce", "scan"):
            fits = bool(given)
        else:
            fits = len(given) == 1 and given[0] is not BOOL
        if not fits:
            raise self.error(f"{what} does not take {listed(given)}")
        if (stmt.op in ("reduce", "scan")) != (stmt.combiner is not None):
            raise self.error(f"{what} {'needs a' if stmt.combiner is None else 'takes no'} combiner")
        if stmt.combiner is not None:
            combiner = self._callee(stmt.combiner, self._depth)
            if (_types(combiner.params), combiner.results) != (given * 2, given):
                signature = f"{listed(given * 2)} and return {listed(given)}"
                raise self.error(f"the combiner '{combiner.name}' must take {signature}")
        self._expect(f"the results of {what}", stmt.results, results)
        self._write(*stmt.results)

    def _tile_access(self, stmt: ir.TileLoad | ir.TileStore) -> None:
        self._tile()
        value = stmt.other if isinstance(stmt, ir.TileLoad) else stmt.value
        self._operands(value, *stmt.indices)
        element = self._access(stmt.array, stmt.indices)
        if self._arrays[stmt.array].space == "local" or not stmt.indices:
            raise self.error(
                f"a tile can't come from, or go to, '{stmt.array}'", "use a global or shared array"
            )
        self._expect(f"an element of '{stmt.array}'", (value,), (element,))
        if isinstance(stmt, ir.TileLoad):
            self._expect(f"a tile of '{stmt.array}'", (stmt.var,), (element,))
            self._write(stmt.var)

    def _tile(self) -> None:
        self._cooperative("a tile")
        if self.kernel.flat:
            raise self.error("a flat kernel has no tiles")

    def _tile_op(self, stmt: ir.TileOp) -> None:
        self._tile()
        self._operands(*stmt.args)
        type, what = stmt.var.type, f"tile {stmt.op}"
        wanted = {
            "dot": (type,) * 3,
            "dot4": (U32, U32, I32),
            "transpose": (type,),
            "spread": (type, I32, I32),
        }
        is_reduction = stmt.op in ir.TILE_OPS and stmt.op not in wanted
        self._expect(f"the operands of {what}", stmt.args, wanted.get(stmt.op, (type, I32)))
        takes_bool = stmt.op in ("transpose", "spread") or stmt.combiner is not None
        if (
            stmt.op not in ir.TILE_OPS
            or (type is BOOL and not takes_bool)
            or (stmt.op == "dot4" and type is not I32)
        ):
            raise self.error(f"there is no {what} that gives {type}")
        if is_reduction and stmt.args[1] not in (ir.Literal(0, I32), ir.Literal(1, I32)):
            raise self.error(f"the axis of {what} must be 0 or 1")
        if stmt.combiner is not None:
            step = self._callee(stmt.combiner, self._depth)
            if stmt.op != "dot" or (_types(step.params), step.results) != ((type,) * 3, (type,)):
                raise self.error(f"only a dot takes a function, and it takes three {type} and returns one")
        self._write(stmt.var)

    def _barrier(self, stmt: ir.Barrier) -> None:
        self._cooperative("a barrier")

    def _condition(self, condition: ir.Expr) -> None:
        self._operands(condition)
        self._expect("a condition", (condition,), (BOOL,))

    def _if(self, stmt: ir.If) -> None:
        self._condition(stmt.condition)
        before = self._assigned
        self._block(stmt.then)
        after_then, self._assigned = self._assigned, before
        self._block(stmt.otherwise)
        self._assigned &= after_then

    def _loop(self, stmt: ir.For | ir.While) -> None:
        self._at_breaks.append(_UNREACHABLE if is_endless(stmt) else self._assigned)
        self._block(stmt.body)
        self._assigned = self._at_breaks.pop()

    def _for(self, stmt: ir.For) -> None:
        var, bounds = stmt.var, (stmt.start, stmt.stop, stmt.step)
        self._operands(*bounds)
        if var.name in self._variables:
            raise self.error(
                f"the loop counter '{var.name}' is also assigned elsewhere", "give it a new name"
            )
        if not var.type.is_integer:
            raise self.error(f"the loop counter '{var.name}' must be an integer, not {var.type}")
        self._expect(f"the range of '{var.name}'", bounds, (var.type,) * 3)
        if not within(stmt.stages, 0, MAX_STAGES):
            raise self.error(f"a loop has {MAX_STAGES} stages at most")
        counter = self._declare(var)
        counter.role = "loop counter"
        self._loop(stmt)
        counter.in_scope = False

    def _while(self, stmt: ir.While) -> None:
        self._condition(stmt.condition)
        self._loop(stmt)

    def _jump(self, stmt: ir.Break | ir.Continue) -> None:
        if not self._at_breaks:
            problem = "can't leave a debug block" if self._in_debug else "is outside any loop"
            raise self.error(f"{type(stmt).__name__.lower()} {problem}")
        if isinstance(stmt, ir.Break):
            self._at_breaks[-1] &= self._assigned
        self._assigned = _UNREACHABLE

    def _return(self, stmt: ir.Return) -> None:
        if self._in_debug:
            raise self.error("return can't leave a debug block")
        self._operands(*stmt.values)
        self._expect("what is returned", stmt.values, self._function.results if self._function else ())
        self._assigned = _UNREACHABLE

    def _fail(self, stmt: ir.Fail) -> None:
        if error_class(stmt.error) is None:
            raise self.error(f"'{stmt.error}' is not an error that a kernel can raise", "try ValueError")

    def _debug(self, stmt: ir.Debug) -> None:
        # The block may be dropped, so nothing after it can rely on it.
        outside = self._assigned, self._at_breaks, self._in_debug
        self._at_breaks, self._in_debug = [], True
        self._block(stmt.body)
        self._assigned, self._at_breaks, self._in_debug = outside

    def _print(self, stmt: ir.Print) -> None:
        self._operands(*stmt.values)
        if len(stmt.pieces) != len(stmt.values) + 1:
            raise self.error("print needs a piece of text before, between and after its values")


_RULES: dict[type, typing.Callable[[Body, typing.Any], None]] = {
    ir.Assign: Body._assign,
    ir.Store: Body._store,
    ir.LoadRun: Body._load_run,
    ir.StoreRun: Body._store_run,
    ir.Clear: Body._clear,
    ir.Atomic: Body._atomic,
    ir.Collective: Body._collective,
    ir.TileLoad: Body._tile_access,
    ir.TileStore: Body._tile_access,
    ir.TileOp: Body._tile_op,
    ir.Barrier: Body._barrier,
    ir.If: Body._if,
    ir.For: Body._for,
    ir.While: Body._while,
    ir.Break: Body._jump,
    ir.Continue: Body._jump,
    ir.Return: Body._return,
    ir.Fail: Body._fail,
    ir.Debug: Body._debug,
    ir.Print: Body._print,
}
