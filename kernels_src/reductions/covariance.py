"""Covariance and correlation matrices, as products of centred data."""

from __future__ import annotations

import math
from typing import Any

from fourfold import lang as ff

from ..arguments import real
from ..matmul.products import bmm_tn
from .calls import MEAN, check_real, computed
from .moments import difference, standardisers
from .totals import sum

__all__ = ["corrcoef", "cov"]

# A matrix product adds its terms one by one, so longer series are cut into runs of about this many.
_RUN = 2048


@ff.elementwise
def centred(x: Any, origin: Any, mean: Any) -> Any:
    """An observation less the mean of its variable, which is `origin + mean`."""
    return difference(x, origin) - mean


@ff.elementwise
def covariance(products: Any, freedom: Any) -> Any:
    """A sum of centred products, over the degrees of freedom."""
    if freedom > 0.0:
        return products / freedom
    return math.nan if products == 0.0 or ff.isnan(products) else ff.copysign(math.inf, products)


@ff.elementwise
def correlation(products: Any, row_squares: Any, column_squares: Any) -> Any:
    """A sum of centred products, over the roots of the two variables' own."""
    scale = ff.sqrt(row_squares) * ff.sqrt(column_squares)
    return ff.clamp(products / scale, -1.0, 1.0) if scale > 0.0 and ff.isfinite(scale) else math.nan


def cov(
    x: Any,
    y: Any = None,
    rowvar: bool = False,
    bias: bool = False,
    ddof: float | None = None,
    *,
    out: Any = None,
) -> Any:
    """The covariance of each pair of variables. Unlike NumPy's default, rows are observations."""
    call = ff.Operands("cov", x=x, y=y, out=out)
    ddof = float(not bias) if ddof is None else real("cov", "ddof", ddof)
    products, count = _centred_products("cov", call, rowvar)
    covariance(products, float(count and count - ddof), out=_output(call, len(products)))
    return call.finish()


def corrcoef(x: Any, y: Any = None, rowvar: bool = False, *, out: Any = None) -> Any:
    """Pearson's correlation of each pair of variables. Unlike NumPy's default, rows are observations."""
    call = ff.Operands("corrcoef", x=x, y=y, out=out)
    products, _ = _centred_products("corrcoef", call, rowvar)
    squares = products.reshape(-1)[:: len(products) + 1]
    correlation(products, squares[:, None], squares, out=_output(call, len(products)))
    return call.finish()


def _output(call: ff.Operands, variables: int) -> ff.DeviceArray:
    """As in NumPy, the result for one variable has no axes."""
    shape = () if variables == 1 else (variables, variables)
    return call.output(shape, MEAN[call.arrays[0].dtype]).reshape(variables, variables)


def _tables(op: str, call: ff.Operands, rowvar: bool) -> list[ff.DeviceArray]:
    """Each argument as a matrix with a row for each observation."""
    x, y = call.arrays
    check_real(op, "x", x)
    if y is not None and y.dtype != x.dtype:
        raise TypeError(f"{op}: 'y' must hold {x.dtype}, as 'x' does, not {y.dtype}")
    tables = []
    for name, array in (("x", x), ("y", y))[: 1 if y is None else 2]:
        if array.ndim not in (1, 2):
            raise ValueError(f"{op}: '{name}' must have 1 or 2 axes, not {array.ndim}")
        tables.append(array[:, None] if array.ndim == 1 else array.T if rowvar else array)
    if len(tables[0]) != len(tables[-1]):
        raise ValueError(f"{op}: 'x' has {len(tables[0])} observations, but 'y' has {len(tables[1])}")
    return tables


def _centred_products(op: str, call: ff.Operands, rowvar: bool) -> tuple[ff.DeviceArray, int]:
    """For each pair of variables, the sum of their products about their means. Also the observations."""
    tables = _tables(op, call, rowvar)
    first, count = tables[0], len(tables[0])
    variables = first.shape[1] + (tables[1].shape[1] if tables[1:] else 0)
    # With runs this long, their products take no more room than the data.
    runs = max(1, count // max(_RUN, variables))
    run = -(-count // (4 * runs)) * 4 if runs > 1 else count
    if first.shape[1] == 1 or abs(first.strides[0]) < abs(first.strides[1]):
        data = call.empty((variables, runs * run), computed(first.dtype)).T
    else:
        data = call.empty((runs * run, variables), computed(first.dtype))
    start = 0
    for table in tables:
        origin, mean, _ = standardisers(call, table, (0,))
        centred(table, origin, mean, out=data[:count, start : start + table.shape[1]])
        start += table.shape[1]
    if runs * run > count:
        data[count:] = ff.zeros((), data.dtype, call.device)
    data = data.reshape(runs, run, variables)
    products = bmm_tn(data, data)
    return sum(products, 0) if runs > 1 else products[0], count
