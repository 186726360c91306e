"""The IR: typed, immutable and structured.

Expressions are pure trees, evaluated when their statement runs. Variables are mutable and belong to
their whole function, but each must be assigned on every path before it is read. So a variable with one
assignment has one value wherever it can be read, and analyses may look through it.

A name is the user's spelling, with `.N` appended where that is taken. Names of variables that the
compiler invents start with `~`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import ClassVar
from typing import Literal as OneOf

from .errors import NOWHERE, Span
from .types import I32, Type

Number = bool | int | float
Space = OneOf["global", "shared", "local"]


class Expr:
    __slots__ = ()
    type: Type


@dataclass(frozen=True, slots=True, eq=False)
class Literal(Expr):
    """A value that `type` holds exactly."""

    value: Number
    type: Type

    # By spelling, so that -0.0 is not 0.0 and NaN is NaN.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and (self.type, repr(self.value)) == (other.type, repr(other.value))

    def __hash__(self) -> int:
        return hash((self.type, repr(self.value)))


@dataclass(frozen=True, slots=True)
class Var(Expr):
    name: str
    type: Type


@dataclass(frozen=True, slots=True)
class Op(Expr):
    """An operation of `ops.OPS`."""

    op: str
    args: tuple[Expr, ...]
    type: Type


@dataclass(frozen=True, slots=True)
class Call(Expr):
    """The result of one of the kernel's functions."""

    function: str
    args: tuple[Expr, ...]
    type: Type


@dataclass(frozen=True, slots=True)
class Load(Expr):
    """One element, widened to its computed type. `args` are i32 indices; one out of bounds is a fault."""

    array: str
    args: tuple[Expr, ...]
    type: Type


@dataclass(frozen=True, slots=True)
class Query(Expr):
    """Where this thread stands in the launch: one of `QUERIES`."""

    what: str
    axis: int = 0
    type: Type = I32


@dataclass(frozen=True, slots=True)
class Dimension(Expr):
    """A global array's extent or stride along an axis, or its offset in its buffer, in elements."""

    what: OneOf["extent", "stride", "offset"]
    array: str
    axis: int = 0
    type: Type = I32


# `grid_size` is the launch's `threads` or `blocks`. `flat_thread_id` counts through a block of any rank.
QUERIES = (
    "global_id",
    "block_id",
    "thread_id",
    "flat_thread_id",
    "grid_size",
    "subgroup_size",
    "subgroup_id",
    "subgroup_lane",
    "tile_row",
    "tile_col",
)
# The queries that make a value a tile: an element's row and its column. Their `axis` is the tile's extent.
# Whatever is computed from a tile is computed for each element, and an extent of 1 stretches to any.
COORDINATES = ("tile_row", "tile_col")


@dataclass(frozen=True, slots=True)
class Stmt:
    """The class variables name the fields that hold operands, assigned variables and nested blocks."""

    span: Span = field(default=NOWHERE, kw_only=True, compare=False)

    OPERANDS: ClassVar[tuple[str, ...]] = ()
    TARGETS: ClassVar[tuple[str, ...]] = ()
    BLOCKS: ClassVar[tuple[str, ...]] = ()


Block = tuple[Stmt, ...]


@dataclass(frozen=True, slots=True)
class Assign(Stmt):
    var: Var
    value: Expr

    OPERANDS = ("value",)
    TARGETS = ("var",)


@dataclass(frozen=True, slots=True)
class Store(Stmt):
    """Write one element. Into a narrow type, floats round to even and integers wrap."""

    array: str
    indices: tuple[Expr, ...]
    value: Expr

    OPERANDS = ("value", "indices")


@dataclass(frozen=True, slots=True)
class LoadRun(Stmt):
    """Read consecutive elements of a flat array at once. The address is aligned to the whole run."""

    results: tuple[Var, ...]
    array: str
    index: Expr

    OPERANDS = ("index",)
    TARGETS = ("results",)


@dataclass(frozen=True, slots=True)
class StoreRun(Stmt):
    """Write consecutive elements of a flat array at once. The address is aligned to the whole run."""

    array: str
    index: Expr
    values: tuple[Expr, ...]

    OPERANDS = ("values", "index")


@dataclass(frozen=True, slots=True)
class Clear(Stmt):
    """Zero a local array."""

    array: str


@dataclass(frozen=True, slots=True)
class Atomic(Stmt):
    """A relaxed read-modify-write, one of `ATOMICS`. `results` is empty or takes the old value."""

    results: tuple[Var, ...]
    op: str
    array: str
    indices: tuple[Expr, ...]
    args: tuple[Expr, ...]

    OPERANDS = ("indices", "args")
    TARGETS = ("results",)


ATOMICS = ("add", "min", "max", "and", "or", "xor", "exchange", "compare_exchange")
FLOAT_ATOMICS = ("add", "min", "max", "exchange")


@dataclass(frozen=True, slots=True)
class Collective(Stmt):
    """An operation that all threads of a block or subgroup reach together. It is no memory barrier.

    `reduce` and `scan` (inclusive) fold `args` in thread order with the function `combiner`, which takes
    two sets of values and returns one. `sum`, `min` and `max` reduce one value in any order.
    `broadcast` and `shuffle` take their last operand as the thread or lane to read from, modulo their number.
    `ballot` gives a u32 with a bit for each lane.
    """

    results: tuple[Var, ...]
    scope: OneOf["block", "subgroup"]
    op: str
    args: tuple[Expr, ...]
    combiner: str | None = None

    OPERANDS = ("args",)
    TARGETS = ("results",)


COLLECTIVES = {
    "block": ("sum", "min", "max", "reduce", "scan", "broadcast"),
    "subgroup": ("sum", "min", "max", "shuffle", "ballot"),
}


@dataclass(frozen=True, slots=True)
class TileLoad(Stmt):
    """Read an element for each in the tile that the indices make, or `other` where it is out of bounds."""

    var: Var
    array: str
    indices: tuple[Expr, ...]
    other: Expr

    OPERANDS = ("indices", "other")
    TARGETS = ("var",)


@dataclass(frozen=True, slots=True)
class TileStore(Stmt):
    """Write those elements of a tile whose indices are in bounds."""

    array: str
    indices: tuple[Expr, ...]
    value: Expr

    OPERANDS = ("value", "indices")


@dataclass(frozen=True, slots=True)
class TileOp(Stmt):
    """An operation on whole tiles, one of `TILE_OPS`.

    `dot` adds the matrix product of its first two operands to the third, summing in any order. With a
    `combiner`, each step is `combiner(total, a, b)`. `dot4` is `dot` on words of four int8.
    `sum`, `min` and `max` reduce along the axis that their second operand gives, to an extent of 1.
    `spread` stretches its first operand to the shape of all three.
    """

    var: Var
    op: str
    args: tuple[Expr, ...]
    combiner: str | None = None

    OPERANDS = ("args",)
    TARGETS = ("var",)


# With the number of operands.
TILE_OPS = {"dot": 3, "dot4": 3, "sum": 2, "min": 2, "max": 2, "transpose": 1, "spread": 3}
TILE_STATEMENTS = (TileLoad, TileStore, TileOp)


@dataclass(frozen=True, slots=True)
class Instruction(Stmt):
    """One of a target's own instructions, which only its code generation makes. Nothing moves across it.

    `form` names it and its variant. It is given the address of `array` at `indices`, if there are any.
    """

    results: tuple[Var, ...]
    form: tuple[str | int, ...]
    args: tuple[Expr, ...] = ()
    array: str = ""
    indices: tuple[Expr, ...] = ()
    writes: bool = False

    OPERANDS = ("indices", "args")
    TARGETS = ("results",)


@dataclass(frozen=True, slots=True)
class Barrier(Stmt):
    """Wait for the block, and order its shared memory accesses; its global ones too if `orders_global`."""

    orders_global: bool = True


@dataclass(frozen=True, slots=True)
class If(Stmt):
    condition: Expr
    then: Block
    otherwise: Block = ()

    OPERANDS = ("condition",)
    BLOCKS = ("then", "otherwise")


@dataclass(frozen=True, slots=True)
class For(Stmt):
    """Python's `for var in range(start, stop, step)`, with the bounds evaluated once.

    Nothing else assigns `var`, and only the body reads it. A step of 0 makes no pass.
    `unroll` asks for a loop with literal bounds to be laid out straight. `stages`, unless 0, is the most
    passes whose dot operands are on their way at once.
    """

    var: Var
    start: Expr
    stop: Expr
    step: Expr
    body: Block
    unroll: bool = False
    stages: int = 0

    OPERANDS = ("start", "stop", "step")
    TARGETS = ("var",)
    BLOCKS = ("body",)


@dataclass(frozen=True, slots=True)
class While(Stmt):
    condition: Expr
    body: Block

    OPERANDS = ("condition",)
    BLOCKS = ("body",)


@dataclass(frozen=True, slots=True)
class Break(Stmt):
    pass


@dataclass(frozen=True, slots=True)
class Continue(Stmt):
    pass


@dataclass(frozen=True, slots=True)
class Return(Stmt):
    values: tuple[Expr, ...] = ()

    OPERANDS = ("values",)


@dataclass(frozen=True, slots=True)
class Fail(Stmt):
    """Record an error for the host to raise. The thread runs on."""

    error: str
    message: str


@dataclass(frozen=True, slots=True)
class Debug(Stmt):
    """Statements for `assert` and `print`, which are dropped unless a run asks for them."""

    body: Block

    BLOCKS = ("body",)


@dataclass(frozen=True, slots=True)
class Print(Stmt):
    """Print a line: the values, with the `pieces` of text before, between and after them."""

    pieces: tuple[str, ...]
    values: tuple[Expr, ...]

    OPERANDS = ("values",)


@dataclass(frozen=True, slots=True)
class Layout:
    """What is known of a global array's memory. The defaults promise nothing but a buffer of its own."""

    # "dense" is C order. "rows" has any strides but the last, which is 1.
    order: OneOf["dense", "rows", "strided"] = "strided"
    # Whether the first element is on a 16-byte boundary.
    aligned: bool = False
    # A power of two that divides the last extent and every other stride.
    row_multiple: int = 1
    # An upper bound on the last extent, or 0.
    row_bound: int = 0
    # Whether the array starts at a run-time offset into its buffer.
    offset: bool = False
    # Arrays with the same positive number share a buffer and may overlap.
    alias_group: int = 0
    # Each aligned run of this many elements is written by one thread at most.
    owned_run: int = 1


@dataclass(frozen=True, slots=True)
class ArrayDecl:
    """An array. None in `shape` is an extent known at launch.

    An array of vectors or structs has `fields`, and their number as a last extent. Where the fields differ in
    type, the elements are u32 bit patterns. `any_rank` marks an argument that is never indexed, whose
    `shape` is only the least rank that it may have.
    """

    name: str
    element: Type
    shape: tuple[int | None, ...]
    space: Space = "global"
    fields: tuple[Type, ...] = ()
    any_rank: bool = False
    layout: Layout = Layout()

    @property
    def static_bytes(self) -> int:
        """The size of a shared or local array."""
        return math.prod(extent or 0 for extent in self.shape) * self.element.size


@dataclass(frozen=True, slots=True)
class ScalarParam:
    """A scalar argument, or the part at `path` of a vector, tuple or struct argument. Never assigned."""

    var: Var
    argument: str
    path: tuple[int, ...] = ()
    default: Literal | None = None


@dataclass(frozen=True, slots=True)
class Function:
    """A pure function: no arrays, queries or effects. Only a combiner has several results."""

    name: str
    params: tuple[Var, ...]
    results: tuple[Type, ...]
    body: Block
    span: Span = field(default=NOWHERE, compare=False)


@dataclass(frozen=True, slots=True)
class Kernel:
    """One entry point with all that it needs. `functions` come before their callers.

    A `cooperative` kernel is launched in blocks; any other in threads, with `block` a mere preference.
    After coarsening, a thread stands for `lanes` of the launch's, so `global_id` on the last axis counts to
    ceil(grid_size / lanes). In a `flat` kernel every access has one index: an offset in elements.
    """

    name: str
    params: tuple[ArrayDecl | ScalarParam, ...]
    body: Block
    scratch: tuple[ArrayDecl, ...] = ()
    functions: tuple[Function, ...] = ()
    cooperative: bool = False
    block: tuple[int, ...] = ()
    grid_rank: int = 1
    lanes: int = 1
    flat: bool = False
    fast_math: bool = False
    doc: str = ""
    span: Span = field(default=NOWHERE, compare=False)

    @property
    def arrays(self) -> dict[str, ArrayDecl]:
        return {a.name: a for a in (*self.params, *self.scratch) if isinstance(a, ArrayDecl)}

    @property
    def scalars(self) -> tuple[Var, ...]:
        return tuple(param.var for param in self.params if isinstance(param, ScalarParam))
