"""Python statements to IR."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator, Sequence

from .. import ir, language, tile
from ..build import FALSE, TRUE, integer_of, negate, op
from ..limits import MAX_EXPANSION
from ..types import BOOL, I32, Type
from ..vectors import Vector
from . import arrays, expressions, functions, tiles
from .coercion import coerce, common_type, natural_type, resolve_type
from .scope import RESULT, Scope
from .values import NONE, ArrayRef, Group, GroupType, Scalar, Static, Value, blank, describe, is_numeric

_UNSUPPORTED: dict[type[ast.stmt], tuple[str, str]] = {
    ast.Raise: ("`raise`", 'use ff.fail(ValueError, "...")'),
    ast.Try: ("`try`", "test for the case with `if`"),
    ast.With: ("`with`", ""),
    ast.Delete: ("`del`", ""),
    ast.FunctionDef: ("`def`", "define it outside the kernel with @ff.func"),
    ast.ClassDef: ("`class`", "define it outside the kernel as a NamedTuple"),
    ast.Import: ("`import`", "import outside the kernel"),
    ast.ImportFrom: ("`import`", "import outside the kernel"),
    ast.Match: ("`match`", "use `if` and `elif`"),
    ast.Global: ("`global`", "write the value to an array"),
    ast.Nonlocal: ("`nonlocal`", "write the value to an array"),
    ast.AnnAssign: ("an annotation with no value", "give it one, as in x: f32 = 0.0"),
}


def compile_block(scope: Scope, nodes: Sequence[ast.stmt]) -> bool:
    """Returns whether control can reach the end. What follows a jump is not compiled."""
    for node in nodes:
        scope.builder.count_node()
        scope.at(node)
        if not _statement(scope, node):
            return False
    return True


def _statement(scope: Scope, node: ast.stmt) -> bool:
    builder = scope.builder
    match node:
        case ast.Assign():
            _assignment(scope, node)
        case ast.AnnAssign() if node.value is not None:
            value = _assigned_value(scope, node.value, node.target)
            declared = _annotation(scope, node.annotation)
            _assign(scope, node.target, functions.as_annotated(builder, value, declared, {}))
        case ast.AugAssign():
            _augmented_assignment(scope, node)
        case ast.Expr():
            expressions.evaluate(scope, node.value)
        case ast.If():
            return _branch(scope, node)
        case ast.For():
            return _for(scope, node)
        case ast.While():
            _while(scope, node)
        case ast.Break() | ast.Continue():
            builder.emit(ir.Break if isinstance(node, ast.Break) else ir.Continue)
            return False
        case ast.Return():
            functions.give_back(scope, expressions.evaluate(scope, node.value) if node.value else NONE)
            return False
        case ast.Assert():
            _assertion(scope, node)
        case ast.Pass():
            pass
        case _:
            what, hint = _UNSUPPORTED.get(type(node), ("this statement", ""))
            raise builder.error(f"{what} is not supported in a kernel", hint)
    return True


def _assigned_value(scope: Scope, node: ast.expr, target: ast.expr) -> Value:
    """An array that this makes is named after its target."""
    if isinstance(node, ast.Tuple) and isinstance(target, ast.Tuple) and len(node.elts) == len(target.elts):
        scope.targets.update(zip(node.elts, target.elts, strict=True))
    scope.targets[node] = target
    return expressions.evaluate(scope, node)


def _annotation(scope: Scope, node: ast.expr) -> object:
    """What a variable's annotation asks for. `Array[...]` and `Const[...]` ask for nothing."""
    declared = expressions.evaluate(scope, node.value if isinstance(node, ast.Subscript) else node)
    if not isinstance(declared, Static):
        raise scope.builder.error(f"{describe(declared)} is not a type")
    if isinstance(node, ast.Subscript):
        if declared.value is not tuple or not isinstance(node.slice, ast.Tuple):
            return None
        items = (resolve_type(scope.builder, _annotation(scope, item), {}) for item in node.slice.elts)
        return GroupType(tuple, tuple(items))
    is_generic = isinstance(node, ast.Name) and node.id in scope.type_variables
    return declared.value.computed if is_generic and isinstance(declared.value, Type) else declared.value


def _assignment(scope: Scope, node: ast.Assign) -> None:
    value = _assigned_value(scope, node.value, node.targets[0])
    if len(node.targets) > 1:
        value = scope.builder.snapshot(value)
    for target in node.targets:
        _assign(scope, target, value)


def _assign(scope: Scope, target: ast.expr, value: Value, keep_constant: bool = False) -> None:
    if isinstance(target, ast.Name):
        scope.bind(target.id, value, keep_constant)
    elif isinstance(target, ast.Tuple | ast.List):
        if any(isinstance(part, ast.Starred) for part in target.elts):
            raise scope.builder.error("`*` in a target is not supported in a kernel", "name each item")
        value = scope.builder.snapshot(value) if isinstance(value, Group) else value
        items = expressions.unpack(scope.builder, value, len(target.elts))
        for part, item in zip(target.elts, items, strict=True):
            _assign(scope, part, item, keep_constant)
    else:
        place = _Place(scope, target, value)
        place.write(place.pending)


def _augmented_assignment(scope: Scope, node: ast.AugAssign) -> None:
    place = None if isinstance(node.target, ast.Name) else _Place(scope, node.target, NONE, reused=True)
    current = place.read() if place else expressions.evaluate(scope, node.target)
    result = expressions.binary(
        scope.builder, node.op, *expressions.evaluate_all(scope, (node.value,), (current,))
    )
    if place:
        place.write(result)
    else:
        _assign(scope, node.target, result)


class _Place:
    """An array element or a variable, and a path of components within it."""

    def __init__(self, scope: Scope, target: ast.expr, pending: Value, reused: bool = False) -> None:
        """`pending` is a value that Python evaluates before the target."""
        self._scope, builder = scope, scope.builder
        steps: list[ast.Attribute | ast.Subscript] = []
        while isinstance(target, ast.Attribute | ast.Subscript):
            steps.insert(0, target)
            target = target.value
        self.pending, root = expressions.evaluate_all(scope, (target,), (pending,))
        while isinstance(root, Group) and not is_numeric(root) and steps:
            root = root.items[self._component(root, steps.pop(0))]
        self._array: ArrayRef | None = None
        if isinstance(root, ArrayRef) and steps and isinstance(first := steps.pop(0), ast.Subscript):
            self.pending, index = expressions.evaluate_all(scope, (first.slice,), (self.pending,))
            self._array = root
            self._indices = arrays.indices_of(builder, root, builder.read_now(index) if reused else index)
            root = blank(root.element)
        elif isinstance(root, Group) and isinstance(target, ast.Name) and scope.has_variable(target.id):
            self._name = target.id
        else:
            raise builder.error(f"can't assign into {describe(root)}", "pass an array in as an argument")
        self._path: list[int] = []
        for step in steps:
            if not isinstance(root, Group) or (self._array is None and root.kind is not Vector):
                hint = "index every axis at once, as in a[i, j]"
                if isinstance(root, Group):
                    hint = "assign a new tuple, or make a changed struct with ._replace(field=...)"
                raise builder.error(f"can't assign to a part of {describe(root)}", hint)
            self._path.append(self._component(root, step))
            root = root.items[self._path[-1]]

    def _component(self, group: Group, step: ast.Attribute | ast.Subscript) -> int:
        builder = self._scope.builder
        if isinstance(step, ast.Subscript):
            return expressions.component_index(builder, group, expressions.evaluate(self._scope, step.slice))
        if step.attr not in group.field_names:
            raise builder.error(f"{describe(group)} has no component '{step.attr}'")
        return group.field_names.index(step.attr)

    def read(self) -> Value:
        scope = self._scope
        value = (
            arrays.load(scope.builder, self._array, self._indices) if self._array else scope.read(self._name)
        )
        for step in self._path:
            assert isinstance(value, Group)
            value = value.items[step]
        return value

    def write(self, value: Value) -> None:
        if self._array:
            arrays.store(self._scope.builder, self._array, self._indices, value, self._path)
            return
        natural_type(self._scope.builder, value)
        whole = self._scope.read(self._name)
        assert isinstance(whole, Group)
        items = tuple(
            value if [position] == self._path else item for position, item in enumerate(whole.items)
        )
        self._scope.bind(self._name, Group(Vector, items))


@contextlib.contextmanager
def _at_run_time(scope: Scope) -> Iterator[list[ir.Stmt]]:
    span = scope.builder.span
    scope.depth += 1
    with scope.builder.collect() as block:
        yield block
    scope.depth -= 1
    scope.builder.span = span


def _branch(scope: Scope, node: ast.If) -> bool:
    test = expressions.condition(scope, node.test)
    if isinstance(test, ir.Literal):
        return compile_block(scope, node.body if test.value else node.orelse)
    changed = scope.changed_in(node)
    before = {name: scope.known[name] for name in changed if name in scope.known}
    sides, reaches_end = [], False
    for body in (node.body, node.orelse):
        scope.known.update(before)
        with _at_run_time(scope) as side:
            reaches_end |= compile_block(scope, body)
        sides.append(tuple(side))
        scope.forget(changed)
    scope.builder.emit(ir.If, test, *sides)
    return reaches_end


def _own_jumps(nodes: Sequence[ast.stmt]) -> bool:
    """Whether a loop body holds a `break` or `continue` of that loop."""
    return any(
        isinstance(node, ast.Break | ast.Continue)
        or (isinstance(node, ast.If) and _own_jumps(node.body + node.orelse))
        for node in nodes
    )


def _refuse_else(scope: Scope, node: ast.For | ast.While) -> None:
    if node.orelse:
        raise scope.builder.error(
            "`else` on a loop is not supported", "set a flag before `break` and test it"
        )


def _while(scope: Scope, node: ast.While) -> None:
    _refuse_else(scope, node)
    builder, changed = scope.builder, scope.changed_in(node)
    scope.forget(changed)
    with _at_run_time(scope) as body:
        test = expressions.condition(scope, node.test)
        if body:
            builder.emit(ir.If, negate(test), (ir.Break(span=builder.span),))
            test = TRUE
        if test != FALSE:
            compile_block(scope, node.body)
    scope.forget(changed)
    builder.emit(ir.While, test, tuple(body))


def _callee_of(scope: Scope, node: ast.expr) -> object:
    if isinstance(node, ast.Call) and isinstance(callee := expressions.evaluate(scope, node.func), Static):
        return callee.value if not node.keywords or callee.value is tile.range else None
    return None


def _for(scope: Scope, node: ast.For) -> bool:
    _refuse_else(scope, node)
    builder, subject = scope.builder, _chosen(scope, node.iter)
    unroll = (
        isinstance(subject, ast.Call)
        and len(subject.args) == 1
        and _callee_of(scope, subject) is language.unroll
    )
    if unroll and isinstance(subject, ast.Call):
        subject = subject.args[0]
    scope.at(subject)
    if not isinstance(subject, ast.Call) or not _is_range(_callee_of(scope, subject)):
        items = expressions.evaluate(scope, subject)
        if not isinstance(items, Group) or _own_jumps(node.body):
            why = " with `break` or `continue`" if isinstance(items, Group) else ""
            hint = "loop over a range, as in `for i in range(len(a))`"
            raise builder.error(f"can't loop over {describe(items)}{why}", hint)
        return _repeat(scope, node, expressions.unpack(builder, builder.snapshot(items), None))
    bounds = _range_bounds(scope, subject)
    fixed = [number for bound in bounds if (number := integer_of(bound)) is not None]
    if unroll and len(fixed) < 3:
        raise builder.error(
            "ff.unroll needs a range known at compile time", "use a Const[int], or a plain range"
        )
    if unroll and range(*fixed)[MAX_EXPANSION:]:
        builder.charge(MAX_EXPANSION + 1)
    if unroll and not _own_jumps(node.body):
        return _repeat(scope, node, [Static(number) for number in range(*fixed)])
    if not isinstance(node.target, ast.Name):
        raise builder.error("a loop over a range has one variable")
    counter, changed = builder.names.var(node.target.id, bounds[0].type), scope.changed_in(node)
    scope.forget(changed)
    with _at_run_time(scope) as body:
        scope.bind(node.target.id, Scalar(counter))
        compile_block(scope, node.body)
    scope.forget(changed)
    builder.emit(ir.For, counter, *bounds, tuple(body), unroll, tiles.stages_of(scope, subject))
    return True


def _chosen(scope: Scope, subject: ast.expr) -> ast.expr:
    """The side of `a if c else b` that a constant picks, as a range is no value that could be selected."""
    if isinstance(subject, ast.IfExp):
        with scope.builder.collect() as effects:
            test = expressions.condition(scope, subject.test)
        if test in (TRUE, FALSE) and not effects:
            return _chosen(scope, subject.body if test == TRUE else subject.orelse)
    return subject


def _is_range(callee: object) -> bool:
    return callee is range or callee is tile.range


def _range_bounds(scope: Scope, call: ast.Call) -> list[ir.Expr]:
    builder = scope.builder
    args = expressions.evaluate_all(scope, call.args)
    if not 1 <= len(args) <= 3:
        raise builder.error("range() takes one to three arguments")
    start, stop, step = [Static(0), *args, Static(1)] if len(args) == 1 else [*args, Static(1)][:3]
    counter = common_type(builder, (start, stop, step))
    if counter.is_float:
        raise builder.error("range() takes integers", "use // or i32(...)")
    bounds = [coerce(builder, bound, I32 if counter is BOOL else counter) for bound in (start, stop, step)]
    if integer_of(bounds[2]) == 0:
        raise builder.error("the step of a range must not be zero")
    if integer_of(bounds[2]) is None:
        bounds[2] = builder.temporary(bounds[2], "~step")
        failure = ir.Fail("ValueError", "the step of a range must not be zero", span=builder.span)
        builder.emit(ir.If, op("eq", bounds[2], 0), (failure,))
    return bounds


def _repeat(scope: Scope, node: ast.For, items: Sequence[Value]) -> bool:
    scope.builder.unrolling += 1
    reaches_end = True
    for item in items:
        scope.at(node)
        _assign(scope, node.target, item, keep_constant=True)
        if not (reaches_end := compile_block(scope, node.body)):
            break
    scope.builder.unrolling -= 1
    return reaches_end


def _assertion(scope: Scope, node: ast.Assert) -> None:
    builder = scope.builder
    message = expressions.evaluate(scope, node.msg) if node.msg else Static(ast.unparse(node.test))
    if not isinstance(message, Static):
        raise builder.error("the message of an assertion must be a constant string")
    with builder.collect() as body:
        test = expressions.condition(scope, node.test)
        if (
            test == FALSE
            and not scope.depth
            and len(builder.call_stack) == 1
            and not scope.has_variable(RESULT)
        ):
            raise builder.error(f"assertion failed at compile time: {message.value}")
        builder.emit(ir.If, negate(test), (ir.Fail("AssertionError", str(message.value), span=builder.span),))
    builder.emit(ir.Debug, tuple(body))
