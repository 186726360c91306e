"""The corpus gives the same results after every pass, whatever the layout and size."""

import functools
import itertools
import zlib

import numpy as np
import pass_corpus as corpus
import pytest
from pass_harness import ALL_OPTIONS, GPU, check_passes, lower, random_view

from fourfold import bf16, f16, f32, i32, u8
from fourfold.dsl.types import as_type

FLAT_FORMS = ("dense", "offset", "misaligned", "strided", "reversed")
ROW_FORMS = (*FLAT_FORMS, "padded", "ragged")


@functools.cache
def lowered(name, element):
    return lower(getattr(corpus, name), T=element)


def generator(*case):
    return np.random.default_rng(zlib.crc32(repr(case).encode()))


def views_for(rng, element, shapes, forms):
    return [random_view(rng, as_type(element).dtype, *each) for each in zip(shapes, forms, strict=True)]


def layouts_and_sizes(rng, forms, count, sizes):
    """Every size on dense arrays; then each other form on one array, at some size, under some options."""
    for size, other in zip(sizes, itertools.cycle(ALL_OPTIONS[1:])):
        yield ["dense"] * count, size, (GPU, other)
    for form in forms[1:]:
        odd_one = rng.integers(count)
        chosen = [form if i == odd_one or rng.random() < 0.5 else "dense" for i in range(count)]
        yield chosen, sizes[rng.integers(2, len(sizes))], (ALL_OPTIONS[rng.integers(3)],)


ELEMENTWISE = [
    *itertools.product(["add", "masked_copy", "swap_and_reread"], [f32, f16, u8]),
    *itertools.product(["add_guarded", "add_returning", "stencil", "pair_sums"], [i32, u8]),
    ("silu_mul", f32),
    ("silu_mul_guarded", bf16),
]


@pytest.mark.parametrize(("name", "element"), ELEMENTWISE, ids=str)
def test_elementwise(name, element):
    rng = generator(name, element)
    for forms, size, options in layouts_and_sizes(rng, FLAT_FORMS, 2, (0, 1, 32, 53)):
        views = views_for(rng, element, [(size,)] * 2, forms)
        threads = size + 21 if name.endswith(("guarded", "returning")) else size
        check_passes(lowered(name, element), views, [max(0, size - 2)], (threads,), options)


@pytest.mark.parametrize("name", ["add", "silu_mul_guarded", "masked_copy", "swap_and_reread"])
@pytest.mark.parametrize("second_start", [0, 48, 50], ids=["same", "beside", "misaligned"])
def test_elementwise_within_one_buffer(name, second_start):
    whole = random_view(generator(name), np.float32, (100,))
    views = [whole._replace(shape=(45,)), whole._replace(start=second_start, shape=(45,))]
    check_passes(lowered(name, f32), views, [45], (45,), ALL_OPTIONS[::2])


def test_one_thread_over_overlapping_views():
    whole = random_view(generator(), np.int32, (8,))
    views = [whole._replace(shape=(4,)), whole._replace(start=0, shape=(5,))]
    check_passes(lowered("pair_sums", i32), views, [0], (1,))


@pytest.mark.parametrize("element", [f32, u8], ids=str)
@pytest.mark.parametrize("name", ["add_2d", "copy_2d_guarded", "lower_triangle"])
def test_two_axes(name, element):
    rng = generator(name, element)
    for forms, cols, options in layouts_and_sizes(rng, ROW_FORMS, 2, (0, 1, 7, 18, 20, 48)):
        views = views_for(rng, element, [(3, cols)] * 2, forms)
        grid = (4, cols + 5) if name.endswith("guarded") else (3, cols)
        check_passes(lowered(name, element), views, [max(0, cols - 1)], grid, options)


ROWS = [("softmax", f32), ("rms_norm", f32), ("rms_norm", bf16), ("layer_norm", f16), ("rescale_twice", f32)]


@pytest.mark.parametrize(("name", "element"), ROWS, ids=str)
def test_rows(name, element):
    rng = generator(name, element)
    for forms, cols, options in layouts_and_sizes(rng, ROW_FORMS, 2, (0, 1, 37, 130, 144)):
        shapes = (2, cols), (cols,), (cols,), (2, cols)
        views = views_for(rng, element, shapes, (forms[0], "dense", "offset", forms[1]))
        check_passes(lowered(name, element), views, [max(0, cols - 3)], (2,), options, regroups=True)


@pytest.mark.parametrize("bounded", [False, True])
@pytest.mark.parametrize("name", ["softmax", "rms_norm"])
def test_rows_too_long_to_hold(name, bounded):
    views = views_for(generator(name), f32, [(1, 1100), (1100,), (1100,), (1, 1100)], ["dense"] * 4)
    check_passes(lowered(name, f32), views, [1099], (1,), [GPU], regroups=True, bounded=bounded)


@pytest.mark.parametrize("name", ["softmax", "rms_norm", "rescale_twice"])
def test_rows_in_place(name):
    views = views_for(generator(name), f32, [(3, 144), (144,), (144,)], ["dense"] * 3)
    check_passes(lowered(name, f32), [*views, views[0]], [141], (2,), [GPU], regroups=True)


def test_packed_dot():
    rng, kernel = generator(), lower(corpus.packed_dot)
    for (form,), cols, options in layouts_and_sizes(rng, ROW_FORMS, 1, (0, 1, 37, 130, 272)):
        views = [random_view(rng, np.uint32, (2, cols), form), random_view(rng, np.uint32, (cols,))]
        check_passes(kernel, [*views, random_view(rng, np.int32, (2,))], [], (2,), options)


@pytest.mark.parametrize(("kernel", "grid"), [(corpus.histogram, 53), (corpus.reverse_blocks, 2)])
@pytest.mark.parametrize("form", FLAT_FORMS)
def test_atomics_and_scratch(kernel, grid, form):
    views = views_for(generator(form), i32, [(53,), (7,)], [form, "dense"])
    check_passes(lower(kernel), views, [], (grid,))
