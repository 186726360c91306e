"""The validator: what it accepts, and the message and position for each thing that it refuses."""

import random
from dataclasses import replace

import pytest

from fourfold.dsl import ir
from fourfold.dsl.analysis.webs import rename_webs
from fourfold.dsl.build import FALSE, TRUE, literal
from fourfold.dsl.errors import CompileError, Span
from fourfold.dsl.text import parse_kernels
from fourfold.dsl.types import BOOL, F16, F32, I32, U32
from fourfold.dsl.validate import validate

PARAMS = "a: f32[?], m: i32[?, ?], h: f16[?], like: f32[?] any_rank, n: i32, c: bool"
TOGETHER = "cooperative block=64"
ADD = "func add(x: i32, y: i32) -> i32 { return x + y }; "


def parse(body="", options="", params=PARAMS):
    return parse_kernels(f"ffir 1\nkernel k({params}) {options} {{\n" + body.replace("; ", "\n") + "\n}")[0]


def refusal(function, *args, **kwargs):
    with pytest.raises(CompileError) as caught:
        function(*args, **kwargs)
    return caught.value


def table(text):
    return [tuple(cell.strip() for cell in line.split(" => ")) for line in text.strip().splitlines()]


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ("if c { x = 1 } else { x = 2 }; y = x", ""),
        ("if c { x = 1 } else { return }; y = x", ""),
        ("while True { x = 1; if c { break } }; y = x", ""),
        ("func f() -> i32 { while True { return 1 } }; x = @f()", ""),
        ("x = select(a[0] > 0.0, 1, 2) + extent(like, -1)", ""),
        ("debug { while c { break } }", ""),
        ("m[5] = 1; x, y = load_run(h[0])", "flat"),
        ("x = block_sum(thread_id()); if x > n { barrier() }", TOGETHER),
        ("if subgroup_id() == 0 { x = subgroup_sum(1.0) }", TOGETHER),
    ],
)
def test_accepts(body, options):
    assert parse(body, options).body


# The last statement of each is the one at fault.
IN_ANY_KERNEL = f"""
x = 1; x = 1.0 => 'x' is f32 here, but i32 before
x: f32 = 1 => the value of 'x' must be f32, not i32
x = f16(1.0) => f16 is a storage type, which only an array's elements can have
x = 2147483648 => i32 can't hold the literal 2147483648
x = -1_u32 => u32 can't hold the literal -1
x = bitcast(1.0, i64) => bitcast does not turn (f32) into i64
x = cast_in_range(n, u32) => cast_in_range does not turn (i32) into u32
x = select(c, 1.0 + a[0], 0.0) => an arm of select can't hold a load or a call
{ADD}x = select(c, 0, @add(1, 2)) => an arm of select can't hold a load or a call
x… = 1 => 'x…' is not a name
n = 1 => the parameter 'n' can't be assigned
if c {{ x = 1 }}; y = x => 'x' may be read before it is assigned
while c {{ x = 1 }}; y = x => 'x' may be read before it is assigned
debug {{ x = 1 }}; y = x => 'x' may be read before it is assigned
while True {{ if c {{ break }}; x = 1; break }}; y = x => 'x' may be read before it is assigned
for i in range(n) {{ i = 1 }} => the loop counter 'i' can't be assigned
for i in range(n) {{}}; x = i => the loop counter 'i' is read outside its loop
i = 0; for i in range(n) {{}} => the loop counter 'i' is also assigned elsewhere
for i in range(0, 4_u32) {{}} => the range of 'i' must be (i32, i32, i32), not (i32, u32, i32)
if n {{}} => a condition must be bool, not i32
break => break is outside any loop
while c {{ debug {{ continue }} }} => continue can't leave a debug block
debug {{ return }} => return can't leave a debug block
return 1 => what is returned must be (), not (i32)
x = m[0] => the index of 'm' must be (i32, i32), not (i32)
a[0_u32] = 1.0 => the index of 'a' must be i32, not u32
h[0] = 1 => a value stored in 'h' must be f32, not i32
x = like[0] => 'like' has any rank, so it can't be indexed
x = extent(a, -1) => 'a' has no extent on axis -1
x = extent(like, -2) => 'like' has no extent on axis -2
x = offset(m, 1) => 'm' has no offset on axis 1
local t: f32[2]; x = extent(t) => extent needs a global array, and 't' is local
clear(a) => only a local array can be cleared, and 'a' is global
x, y = load_run(a[0]) => a run of elements needs a flat kernel
atomic_add(h[0], 1.0) => atomic add does not work on a global array of f16
atomic_or(a[0], 1.0) => atomic or does not work on a global array of f32
local t: i32[2]; atomic_add(t[0], 1) => atomic add does not work on a local array of i32
atomic_compare_exchange(m[0, 0], 1) => the operands of atomic compare_exchange must be (i32, i32), not (i32)
x: u32 = atomic_add(m[0, 0], 1) => the result of atomic add must be i32, not u32
x = global_id(1) => global_id takes an axis from 0 to 0 here, not 1
x = thread_id() => thread_id needs a cooperative kernel
barrier() => a barrier needs a cooperative kernel
x = block_sum(1) => block sum needs a cooperative kernel
fail(SystemExit, "") => 'SystemExit' is not an error that a kernel can raise
func f() -> i32 {{ return global_id() }} => the function 'f' must be pure, so it can't use global_id
func f() -> f32 {{ return a[0] }} => the function 'f' must be pure, so it can't use arrays
func f() -> i32 {{ print() }} => the function 'f' must be pure, so it can't use a Print statement
func f(x: bool) -> i32 {{ if x {{ return 1 }} }} => the function 'f' can end without returning a value
func f(x: i32, x: i32) -> i32 {{ return x }} => 'x' is declared twice
func f() -> i32 {{ return }} => what is returned must be (i32), not ()
func f() -> (i32, i32) {{ return 1, 2 }}; x = @f() => 'f' has several results, so it can only be a combiner
{ADD}x = @add(1) => the arguments of 'add' must be (i32, i32), not (i32)
{ADD}{ADD[:-2]} => the function 'add' is defined twice
"""
IN_A_FLAT_KERNEL = """
x = m[0, 0] => the index of 'm' must be (i32), not (i32, i32)
x, y, z = load_run(a[0]) => a run has 2, 4, 8 or 16 elements, and 16 bytes at most
store_run(m[0], n, n, n, n, n, n, n, n) => a run has 2, 4, 8 or 16 elements, and 16 bytes at most
store_run(a[0], 1.0, 1) => a run of 'a' must be (f32, f32), not (f32, i32)
x, x = load_run(a[0]) => this assigns one variable twice
"""
IN_A_COOPERATIVE_KERNEL = f"""
x = thread_id(1) => thread_id takes an axis from 0 to 0 here, not 1
x = block_sum(c) => block sum does not take (bool)
x = subgroup_ballot(n) => subgroup ballot does not take (i32)
x = subgroup_shuffle(n, 1_u32) => subgroup shuffle does not take (i32, u32)
x: f32 = block_max(n) => the results of block max must be i32, not f32
x = block_scan(n) => block scan needs a combiner
{ADD}x = block_sum(n, @add) => block sum takes no combiner
{ADD}x = block_reduce(1.0, @add) => the combiner 'add' must take (f32, f32) and return (f32)
if thread_id() > 0 {{ return }}; barrier() => ff.barrier must be reached by every thread of the block \
together, but threads may part ways at line 3
"""


@pytest.mark.parametrize(
    ("options", "body", "message"),
    [
        (options, *row)
        for options, rows in {
            "": IN_ANY_KERNEL,
            "flat": IN_A_FLAT_KERNEL,
            TOGETHER: IN_A_COOPERATIVE_KERNEL,
        }.items()
        for row in table(rows)
    ],
)
def test_refuses_code(options, body, message):
    error = refusal(parse, body, options)
    assert (error.message, error.span.line) == (message, 3 + body.count("; "))


DECLARATIONS = """
params => a: f32[?], a: i32 => 'a' is declared twice
params => class: i32 => 'class' can't name an argument
params => a.1: f32[?] => 'a.1' can't name an argument
params => ﬁ: i32 => 'ﬁ' can't name an argument
params => x: f32 = 1 => 'x' is f32, but its default is not
params => x: i32 argument=v, y: i32 argument=v path=0 => \
the parts of the argument 'v' overlap or are out of order
params => x: i32 argument=v path=0, y: i32 = 1 argument=v path=1 => \
only some parts of the argument 'v' have a default
params => a: f32[?, ?, ?, ?, ?, ?, ?, ?, ?] => 'a' has more than the limit of 8 axes
params => a: f32[65536, 65536] => 'a' must have from 0 to 2130706432 elements
params => a: f32[4] any_rank => 'a' has any rank, so none of its extents can be fixed
params => a: f32[?] fields=(f32, f32) => the last extent of 'a' must be 2, the number of its fields
params => a: f32[?, 2] fields=(f32, i32) => f32 elements can't hold the fields (f32, i32) of 'a'
params => a: f32[?] order=columns => the order of 'a' must be one of dense, rows, strided
params => a: f32[?] row_multiple=6 => the row_multiple of 'a' must be a power of two
params => a: f32[?] owned_run=0 => the owned_run of 'a' must be from 1 to 2130706432
options => block=(64, 64) => a block has 1 to 3 positive extents and 1024 threads at most
options => cooperative => a cooperative kernel needs a block shape
options => cooperative block=8 lanes=2 => a cooperative kernel has one lane
options => grid_rank=0 => grid_rank must be from 1 to 8, not 0
options => lanes=0 => lanes must be from 1 to 64, not 0
body => shared t: f32[4] => the shared array 't' needs a cooperative kernel
body => global t: f32[4] => 't' is not an argument, so it must be shared or local
body => local a: f32[4] => 'a' is declared twice
body => local t: f32[?] => the shape of the local array 't' must be fixed and positive
body => local t: f32[4] aligned => the local array 't' can't have fields, any rank or a layout
body => local t: f32[2049] => the local array 't' takes 8196 bytes; the limit is 8192
"""


@pytest.mark.parametrize(("part", "text", "message"), table(DECLARATIONS))
def test_refuses_declarations(part, text, message):
    assert refusal(parse, **{part: text}).message == message


X, N, ONE = ir.Var("x", I32), ir.Var("n", I32), literal(1)


@pytest.mark.parametrize(
    ("stmt", "message"),
    [
        (ir.Assign(X, ir.Op("add", (N, TRUE), I32)), "add does not take (i32, bool)"),
        (ir.Assign(X, ir.Op("lt", (N, N), I32)), "lt gives bool, not i32"),
        (ir.Assign(X, ir.Op("gamma", (N,), I32)), "there is no operation 'gamma'"),
        (ir.Assign(X, ir.Var("n", U32)), "'n' is u32 here, but i32 before"),
        (ir.Assign(X, X), "'x' may be read before it is assigned"),
        (ir.Assign(X, ir.Load("h", (N,), F16)), "a load from 'h' gives f32, not f16"),
        (ir.Assign(X, ir.Literal(0.1, F32)), "f32 can't hold the literal 0.1"),
        (ir.Assign(X, ir.Literal(1, F32)), "f32 can't hold the literal 1"),
        (ir.Assign(X, ir.Literal(True, I32)), "i32 can't hold the literal True"),
        (ir.Assign(X, ir.Query("warp")), "there is no query 'warp'"),
        (ir.Assign(X, ir.Call("f", (), I32)), "no function 'f' is defined before this"),
        (ir.Clear("b"), "there is no array 'b'"),
        (ir.Atomic((), "mul", "a", (N,), (N,)), "there is no atomic 'mul'"),
        (ir.Collective((X,), "subgroup", "scan", (N,)), "there is no collective 'subgroup scan'"),
        (ir.Print(("",), (N,)), "print needs a piece of text before, between and after its values"),
        (ir.If(TRUE, [ir.Return()]), "a block must be a tuple, not list"),
    ],
)
def test_refuses_what_text_cannot_say(stmt, message):
    outer = Span("k.py", 7)
    error = refusal(validate, replace(parse(), body=(ir.If(TRUE, (stmt,), span=outer),)))
    assert (error.message, error.span) == (message, outer)


def test_refuses_recursion():
    function = ir.Function("f", (), (I32,), (ir.Return((ir.Call("f", (), I32),)),))
    error = refusal(validate, ir.Kernel("k", (), (), functions=(function,)))
    assert error.message == "no function 'f' is defined before this"


def test_depth_counts_through_calls():
    chain = "".join(f"func f.{n + 1}() -> i32 {{ return @f.{n}() }}; " for n in range(100))
    error = refusal(parse, "func f.0() -> i32 { return 1 }; " + chain)
    assert error.message == "this is nested deeper than the limit of 150"


def test_definite_assignment_agrees_with_the_web_analysis():
    rng, condition = random.Random(1), ir.Var("c", BOOL)

    def block(depth, in_loop):
        return tuple(statement(depth, in_loop) for _ in range(rng.randrange(4)))

    def statement(depth, in_loop):
        choices = [lambda: ir.Assign(X, ONE), lambda: ir.Assign(N, X), ir.Return]
        choices += [ir.Break, ir.Continue] * in_loop
        choices += [
            lambda: ir.If(condition, block(depth - 1, in_loop), block(depth - 1, in_loop)),
            lambda: ir.While(rng.choice([condition, TRUE, FALSE]), block(depth - 1, True)),
        ] * depth
        return rng.choice(choices)()

    def accepts(check, *args):
        try:
            check(*args)
        except CompileError:
            return False
        return True

    verdicts = []
    for _ in range(1000):
        # Unreachable code may read a variable only if some assignment gives it a type.
        body = (ir.If(condition, (ir.Assign(X, ONE),)), *block(3, False), ir.Assign(N, X))
        verdicts.append(accepts(validate, ir.Kernel("k", (ir.ScalarParam(condition, "c"),), body)))
        assert verdicts[-1] == accepts(rename_webs, body, (condition,)), body
    assert 100 < sum(verdicts) < 900
