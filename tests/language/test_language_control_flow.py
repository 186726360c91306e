"""Statements and the order of evaluation, against Python running the same functions."""

# ruff: noqa: B007, B020, SIM102, SIM222, SIM223

import numpy as np
import pytest
from conformance import INTEGERS, case_in, check_like_python, check_rows, unless_missing, wrap

import fourfold as ff
from fourfold import Array, i32

BRANCHES, LOOPS, RETURNS = [], [], []
branch_case, loop_case, return_case = map(case_in, (BRANCHES, LOOPS, RETURNS))


@branch_case
def elif_chain(a, b):
    if a < 0:
        kind = 1
    elif a == b:
        kind = 2
    elif a % 2:
        kind = 3
    else:
        kind = 4
    return kind


@branch_case
def chained_comparisons(a, b):
    return (
        (2 < a < 9) + 2 * (a < b <= 4 != a) + 4 * (2 < 50 < 9) + 8 * (a == b == 3) + 16 * (0 <= a + b < a * b)
    )


@branch_case
def boolean_operators_give_an_operand(a, b):
    return (a and b) + 100 * (a or b) + 10000 * (a % 2 or b % 3 or 7) + 100000 * (a > 2 and b and 3)


@branch_case
def truth_of_numbers(a, b):
    count = 0
    if a:
        count += 1
    if not (a and b * 0.5):
        count += 2
    if a > 3 or (b and not a % 3):
        count += 4
    if False and a:
        count += 8
    if a or True:
        count += 16
    return count


@branch_case
def nested_conditional_expressions(a, b):
    p, q = (a, 1) if a > b else (2, b)
    return (1 if a < 0 else 2 if b < 0 else 3) * 1000 + p * 20 + q


@branch_case
def membership(a, b):
    return (
        (a in (1, 5, b)) + 2 * (a not in (0, 2)) + 4 * ((a, b) in ((1, 2), (3, 3))) + 8 * ((a, b) != (2, 1))
    )


@branch_case
def swaps_and_multiple_targets(a, b):
    a, b = b, a
    c = d = a + 1
    a = e = a * 2
    (f, g), h = (b, a), c
    [f, g] = g - f, f
    return a + 3 * b + 7 * c + 11 * d + 13 * e + 17 * f + 19 * g + 23 * h


@branch_case
def augmented_assignments(a, b):
    a += 7
    a *= 5
    a -= b
    a <<= 3
    a |= 5
    a ^= b
    a //= 3
    a &= 0xFFF
    a >>= 1
    a **= 2
    a %= 1009
    return a


@branch_case
def constants_end_where_a_branch_may_change_them(a, b):
    k, step = 3, 1
    before = k * 2
    if a > 0:
        k = 5
        step = k + 1
    else:
        before += k
    if b > 0:
        if a > 4:
            k += step
    return before + 100 * k + 10000 * step


@loop_case
def break_and_continue(a, b):
    total = 0
    for k in range(a):
        if k == b:
            continue
        if k > b + 4:
            break
        total += k * k
    return total


@loop_case
def nested_jumps(a, b):
    total = 0
    for row in range(a):
        col = 0
        while True:
            col += 1
            if col > row:
                break
            if (row + col) % 3 == 0:
                continue
            total += col
        if total > 20 * b:
            break
        total += 1
    return total


@loop_case
def collatz(a, b):
    n, steps = abs(a * 7 + b) + 1, 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


@loop_case
def bounds_are_evaluated_once(a, b):
    step, total = abs(b) + 1, 0
    for k in range(b, a, step):
        a -= 1
        step += 1
        total += k
    return total + a + step


@loop_case
def assigning_the_counter_changes_no_pass(a, b):
    total = 0
    for k in range(a):
        k += b
        total += k
    return total


@loop_case
def the_counter_outlives_its_loop(a, b):
    k = j = -1
    for k in range(a):
        if k == b:
            break
    for j in range(a, b, -2):
        pass
    for a in range(a):
        b += a
    return k + 100 * j + 10000 * (a + b)


@loop_case
def an_inner_loop_reuses_the_counter(a, b):
    total = 0
    for k in range(a):
        for k in range(b):
            total += k
        total += 100 * k
    return total


@loop_case
def literal_steps(a, b):
    total = 0
    for k in range(a, b, -1):
        total += k
    for k in range(b, a, 3):
        total += 100 * k
    for k in range(10, -10, -7):
        total += k * a
    for k in range(5, 5):
        total += 1
    return total


@loop_case
def fibonacci(a, b):
    previous, current = 0, 1
    for _ in range(min(a, 20)):
        previous, current = current, previous + current + b
    return previous


@loop_case
def unrolled_loops(a, b):
    total, weights = 0, (a, b, 3, a * b)
    for k in ff.unroll(range(3, -1, -1)):
        if k % 2:
            total += weights[k] << k
        elif a > k:
            total -= weights[k]
    for j in ff.unroll(range(0)):
        total = 0
    for weight, factor in ((a, 2), (b, 3), (total, 1)):
        total += weight * factor
    return total + k


@loop_case
def a_constant_chooses_the_loop(a, b):
    total = 0
    for n in (2, 5):
        for k in ff.unroll(range(n)) if n <= 2 else range(n):
            total += a * k + b
    for item in (a, 1) if a > b else (b, 2):
        total += item
    return total


@loop_case
def unrolled_loops_with_jumps(a, b):
    total = 0
    for k in ff.unroll(range(6)):
        if k == a:
            continue
        if k == b:
            break
        for j in ff.unroll(range(2)):
            total += 1 << k + j
    return total


@loop_case
def a_condition_that_needs_statements(a, b):
    passes = 0
    while early_returns(a, b) != 4 and passes < 9:
        a += 1
        passes += 1
        if a % 2:
            continue
        b -= 1
    return passes * 100 + b


@return_case
def early_returns(a, b):
    if a < 0:
        return 1
    if b < 0:
        if a > 5:
            return 2
        a += 1
    elif a == b:
        return 3
    return a % 5


@return_case
def return_from_nested_loops(a, b):
    for row in range(a):
        for col in range(row):
            if row * col == b * 2:
                return row * 100 + col
        if row == 9:
            break
    return -1


@return_case
def return_from_an_endless_loop(a, b):
    while True:
        a += 3
        if a > b * 2:
            return a


@ff.func
def search(a, b):
    """Two results, so this is inlined."""
    for row in range(a):
        col = 0
        while col < row:
            if row + col == b + 3:
                return row, col
            col += 1
    if a == b:
        return 7, 7
    return -1, a


@return_case
def inlined_returns_leave_only_their_function(a, b):
    total = 0
    for k in range(3):
        row, col = search(a - k, b)
        if row == 7:
            continue
        total = total * 50 + row * 7 + col
    return total


@ff.func
def ladder(a, b):
    for k in ff.unroll(range(12)):
        if a == k:
            return k * k, b
        b += k
    return -1, b


@return_case
def many_early_returns(a, b):
    first, second = ladder(a, b)
    return first * 1000 + second


@ff.func
def count_down(a, b):
    while True:
        for k in range(3):
            if a - k < b:
                return a, k
        a -= 4


@return_case
def inlined_endless_loop(a, b):
    first, second = count_down(a, b) if a % 2 else (0, 9)
    return first * 10 + second


@return_case
def code_after_a_return_is_ignored(a, b):
    if a > b:
        return a
    else:
        return b
    return [a, b]


@pytest.mark.parametrize("cases", [BRANCHES, LOOPS, RETURNS], ids=["branches", "loops", "returns"])
def test_statements_mean_what_they_do_in_python(device, cases):
    check_like_python(cases, xs=(*range(-6, 14), 50))


def test_a_kernel_can_return_early(device):
    @ff.kernel
    def run(x: Array[i32], out: Array[i32]):
        i = ff.global_id()
        if x[i] < 0:
            return
        out[i] = 0
        for k in range(x[i]):
            if k == 5:
                return None
            out[i] += 1
        out[i] += 100

    x, out = np.arange(1003, dtype=np.int32) % 11 - 2, np.full(1003, -1, np.int32)
    run(x, out, threads=len(x))
    np.testing.assert_array_equal(out, np.where(x < 0, -1, np.where(x > 5, 5, x + 100)))


@pytest.mark.parametrize("type", INTEGERS, ids=str)
def test_ranges_near_the_limits(device, type):
    low, high = type.bounds
    steps = tuple(step for step in (1, 3, 256, high, -1, -3, low) if step >= low and step)

    @ff.func
    def passes(start, stop, step):
        count, last = type(0), type(0)
        for k in range(start, stop, step):
            count, last = count + 1, k
            if count == 20:
                break
        return count, last

    @ff.kernel
    def run(bounds: Array[type], out: Array[type]):
        i = ff.global_id()
        start, stop = bounds[i, 0], bounds[i, 1]
        out[0, i], out[1, i] = passes(start, stop, bounds[i, 2])
        for k in ff.unroll(range(len(steps))):
            out[2 * k + 2, i], out[2 * k + 3, i] = passes(start, stop, steps[k])
        out[-2, i], out[-1, i] = passes(type(high - 7), high, 5)

    def oracle(*bounds):
        taken = range(*bounds)[:20]
        return len(taken), taken[-1] if taken else 0

    ends = [low, low + 1, low + 7, wrap(-4, type.dtype), 0, 5, high - 700, high - 7, high - 1, high]
    cases = [(start, stop, step) for start in ends for stop in ends for step in steps]
    expected = [
        [*(n for step in (own, *steps) for n in oracle(start, stop, step)), *oracle(high - 7, high, 5)]
        for start, stop, own in cases
    ]
    bounds, out = np.array(cases, type.dtype), np.zeros((len(expected[0]), len(cases)), type.dtype)
    with unless_missing(device, type):
        run(bounds, out, threads=len(cases))
        check_rows(out, np.array(expected, type.dtype).T, *bounds.T)


def test_a_step_of_zero_is_an_error(device):
    @ff.kernel
    def run(out: Array[i32], step: i32):
        for k in range(0, 4, step):
            out[k] = 1

    with pytest.raises(ValueError, match="the step of a range must not be zero"):
        run(np.zeros(4, np.int32), 0, threads=1)
        ff.synchronize()


def test_a_long_loop_gives_the_right_sum_or_an_error(device):
    @ff.kernel
    def run(x: Array[i32], out: Array[i32]):
        total = 0
        for k in range(len(x)):
            total += x[k]
        out[0] = total

    x, out = np.arange(200_000, dtype=np.int32) % 7, np.zeros(1, np.int32)
    try:
        run(x, out, threads=1)
        ff.synchronize()
    except ff.DeviceError as error:
        assert device.target.cuts_loops and "loop" in str(error)
    else:
        assert out[0] == x.sum()


@ff.func
def tick(log, i, digit):
    """Appends a digit to the thread's log, so that the log shows what ran and in which order."""
    log[i] = log[i] * 4 + digit
    return digit


@ff.func
def effects_in_order(a, log, i, case):
    if case == 0:
        return a > 0 and tick(log, i, 1) > 0 and a > 1 and tick(log, i, 2) > 5 and tick(log, i, 3) > 0
    if case == 1:
        return a > 1 or tick(log, i, 1) < a + 1 or tick(log, i, 2)
    if case == 2:
        return tick(log, i, 1) <= a < tick(log, i, 2) < tick(log, i, 3)
    if case == 3:
        return tick(log, i, 1) if a else tick(log, i, 2)
    if case == 4:
        return log[i] + tick(log, i, 1) * log[i] - tick(log, i, 2) + log[i]
    if case == 5:
        log[i] += tick(log, i, 3)
    if case == 6:
        log[i + tick(log, i, 0)] += tick(log, i, 2)
    if case == 7:
        log[i + tick(log, i, 0)] = log[i] + tick(log, i, 1)
    if case == 8:
        return max(log[i], tick(log, i, 1), a) + subtract(b=tick(log, i, 2), a=log[i])
    if case == 9:
        before, log[i] = log[i], a
        return before
    if case == 10:
        same(log, tick(log, i, 1))[i] = log[i] + 1
    if case == 11:
        return (log[i], tick(log, i, 1))[0]
    return 0


@ff.func
def subtract(a, b):
    return a - b


@ff.func
def same(array, _):
    return array


def test_effects_happen_once_and_in_pythons_order(device):
    @ff.kernel
    def run(x: Array[i32], log: Array[i32], out: Array[i32]):
        i = ff.global_id()
        for case in ff.unroll(range(12)):
            log[i] = 1
            out[2 * case, i] = effects_in_order(x[i], log, i, case)
            out[2 * case + 1, i] = log[i]

    def oracle(a, case):
        log = [1]
        return effects_in_order(a, log, 0, case), log[0]

    x, out = np.arange(4, dtype=np.int32), np.zeros((24, 4), np.int32)
    run(x, np.zeros_like(x), out, threads=4)
    check_rows(out, np.array([[n for case in range(12) for n in oracle(a, case)] for a in range(4)]).T, x)


def test_a_guard_protects_a_load(device):
    far = 2**28

    @ff.kernel
    def run(x: Array[i32], out: Array[i32]):
        i = ff.global_id()
        j = i if i < len(x) else i + far
        out[0, i] = j < len(x) and x[j] > 0
        out[1, i] = j >= len(x) or x[j] > 0
        out[2, i] = x[j] if j < len(x) else -1
        out[3, i] = len(x) > j >= x[j]
        out[4, i] = 7 if j >= len(x) else 8 if x[j] > 0 else 9
        steps = 0
        while j < len(x) and x[j] != 0:
            j, steps = j + 1, steps + 1
        out[5, i] = steps

    out = np.zeros((6, 5), np.int32)
    run(np.int32([3, 0, 1]), out, threads=5)
    expected = [[1, 0, 1, 0, 0], [1, 0, 1, 1, 1], [3, 0, 1, -1, -1], [0, 1, 1, 0, 0], [8, 9, 8, 7, 7]]
    check_rows(out, [*expected, [1, 0, 1, 0, 0]])
