"""Valid kernels that tempt a pass into changing their result."""

import ml_dtypes
import numpy as np
import pytest
from pass_harness import GPU, check_passes, parse, run, specialized, view_of

from fourfold.dsl.passes import Options, optimize


def counting(*shape, dtype=np.int32):
    return view_of(np.arange(1, 1 + np.prod(shape)).astype(dtype).reshape(shape))


def test_runs_are_not_owned_if_threads_past_the_guard_write_elsewhere():
    kernel = parse("""
        kernel k(a: u8[?], n: i32) {
            i = global_id()
            if i < n {
                a[i] = 1
            } else {
                a[n + (i - n) * 7 % 64] = 2
            }
        }""")
    check_passes(kernel, [counting(96, dtype=np.uint8)], [32], (96,), [GPU])


def test_no_write_back_where_threads_past_the_guard_write():
    kernel = parse("""
        kernel k(a: i32[?], n: i32) {
            i = global_id()
            if i < n {
                if i % 2 == 0 {
                    a[i] = -1
                }
            } else {
                a[(i - n) * 2 + 1] = -2
            }
        }""")
    check_passes(kernel, [counting(16)], [16], (24,), [GPU])


def test_runs_are_not_owned_if_rows_of_threads_share_them():
    kernel = parse("""
        kernel k(a: u8[?], n: i32) grid_rank=2 {
            r = global_id(0)
            i = global_id(1)
            if i < n - r * n {
                a[i] = 1
            } else if r == 1 and i - n >= 0 {
                a[i] = 2
            }
        }""")
    check_passes(kernel, [counting(32, dtype=np.uint8)], [18], (2, 32), [GPU])


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_a_skipped_store_keeps_the_bits_of_a_narrow_nan(name, dtype):
    kernel = parse(f"""
        kernel k(a: {name}[?]) {{
            i = global_id()
            if a[i] < 0.0 {{
                a[i] = 0.0
            }}
        }}""")
    bits = np.array([0x7F81, 0xFFA5, 0x7C01, 0xBC00] * 4, np.uint16)
    check_passes(kernel, [view_of(bits.view(dtype))], [], (16,), [GPU])


def test_a_narrow_store_rounds_before_it_is_read_back():
    kernel = parse("""
        kernel k(a: u8[?], out: i32[?]) {
            i = global_id()
            a[i] = a[i] * 77
            out[i] = a[i]
        }""")
    check_passes(kernel, [counting(40, dtype=np.uint8), counting(40)], [], (40,))


def test_a_guarded_index_that_would_overflow_is_not_loaded_early():
    kernel = parse("""
        kernel k(a: i32[?], out: i32[?], shift: i32) {
            i = global_id()
            v = 0
            if shift < 100 {
                v = a[i + max(shift, 0) * 4]
            }
            out[i] = v
        }""")
    check_passes(kernel, [counting(16), counting(16)], [2**29], (16,), [GPU])


def test_bounds_checks_catch_an_index_that_has_overflowed():
    kernel = parse("""
        kernel k(a: i32[?]) {
            a[global_id() * 1073741824] = 1
        }""")
    views = [counting(8)]
    checked = optimize(specialized(kernel, views), Options(checked=True))
    assert run(checked, views, [], (4,)).failures == {"IndexError"}


def row_kernel(before="", inside="acc = acc + x[row, col]", after="", reduction="sum"):
    return parse(f"""
        kernel k(x: i32[?, ?], out: i32[?]) cooperative block=8 {{
            row = block_id()
            acc = 0
            {before}
            for col in range(thread_id(), extent(x, 1), 8) {{
                {inside}
            }}
            {after}
            total = block_{reduction}(acc)
            if thread_id() == 0 {{
                out[row] = total
            }}
        }}""")


@pytest.mark.parametrize(
    "parts",
    [
        {"before": "acc = thread_id() + 5"},
        {"after": "if thread_id() == 1 {\n acc = 0\n }"},
        {"after": "while acc > 100 {\n acc = 7\n }"},
        {"after": "acc = acc * thread_id()"},
        {"after": "acc = subgroup_max(acc)"},
        {"reduction": "max"},
        {"inside": "acc = x[row, col]"},
        {"inside": "acc = acc + acc + x[row, col]"},
        {"inside": "acc = x[row, col] - acc"},
        {"inside": "acc = acc + x[row, col] * thread_id()"},
        {"inside": "if acc < 30 {\n acc = acc + x[row, col]\n }"},
        {"inside": "x[row, col] = col", "after": "acc = x[row, thread_id()] * thread_id()"},
        {"inside": "x[row, col] = -col", "after": "barrier()\n acc = x[row, 9 - thread_id()]"},
    ],
    ids=str,
)
def test_columns_stay_with_their_thread_where_it_matters(parts):
    check_passes(row_kernel(**parts), [counting(2, 48), counting(2)], [], (2,), [GPU])


def test_an_element_stays_with_one_thread_when_the_loop_bound_changes():
    kernel = parse("""
        kernel k(a: i32[?]) cooperative block=8 {
            for n in range(5, 40, 3) {
                for col in range(thread_id(), n, 8) {
                    a[col] = a[col] * 3 + n
                }
            }
        }""")
    check_passes(kernel, [counting(40)], [], (1,))


def test_runs_are_not_owned_if_another_loop_shares_them_between_blocks():
    kernel = parse("""
        kernel k(a: u8[?, ?], x: u8[?], rows: i32[?]) cooperative block=8 {
            b = block_id()
            for col in range(thread_id(), 32, 8) {
                a[b, col] = x[col]
            }
            for c in range(thread_id(), 32, 8) {
                v = x[c]
                if c % 2 == b {
                    a[rows[1], c] = v
                }
            }
        }""")
    views = [counting(3, 32, dtype=np.uint8), counting(32, dtype=np.uint8), counting(2)]
    check_passes(kernel, views, [], (2,), [GPU])


def test_subgroups_stay_together_through_unrolling():
    kernel = parse("""
        kernel k(out: i32[?, ?]) cooperative block=64 {
            for j in unroll(0, 2, 1) {
                t = thread_id()
                if t < 32 {
                    s = subgroup_sum(t + j)
                    out[j, t] = s
                }
            }
        }""")
    check_passes(kernel, [counting(2, 32)], [], (1,))


def test_an_array_of_no_axes_in_a_shared_loop():
    kernel = parse("""
        kernel k(x: i32[?], flag: i32[]) cooperative block=8 {
            for col in range(thread_id(), 32, 8) {
                if x[col] == 7 {
                    flag[] = col
                }
                x[col] = 0
            }
        }""")
    check_passes(kernel, [counting(32), view_of(np.zeros((), np.int32))], [], (1,))


@pytest.mark.parametrize("second_start", [0, 16], ids=["same", "beside"])
def test_a_load_stays_uniform_when_its_array_shares_memory(second_start):
    kernel = parse("""
        kernel k(counts: i32[?], out: i32[?]) cooperative block=8 {
            for j in range(0, counts[1], 1) {
                total = block_sum(thread_id() + j)
                out[8 + thread_id()] = total
            }
        }""")
    first = counting(32)._replace(shape=(16,))
    check_passes(kernel, [first, first._replace(start=second_start)], [], (1,))
