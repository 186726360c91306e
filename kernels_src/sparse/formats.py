"""The sparse matrix classes. Each converts from the others, from SciPy's, and from a dense matrix."""

from __future__ import annotations

import importlib
import math
import numbers
import sys
from typing import Any, ClassVar, Self

import numpy as np

from fourfold import lang as ff

from .conversions import Compressed, compress, compress_dense, spread_entries, transpose
from .pattern import Pattern
from .validation import (
    check_compressed,
    check_coordinates,
    checked_shape,
    device_for,
    own_indices,
    own_values,
    values_on,
)

__all__ = ["coo_array", "csc_array", "csr_array", "from_dense"]


class SparseArray:
    """What the formats share. The elements of `data` may be changed; those of an index array must not be."""

    format: ClassVar[str]
    _data: ff.DeviceArray
    _shape: tuple[int, int]

    def __init__(self, matrix: Any, shape: Any = None, dtype: Any = None, *, device: Any = None) -> None:
        op = type(self).__name__
        shape = None if shape is None else checked_shape(op, shape)
        if isinstance(matrix, tuple):
            source = self._from_parts(matrix, shape, dtype, device)
        elif isinstance(matrix, SparseArray):
            source = matrix._copied(op, dtype, device)
        elif (scipy := sys.modules.get("scipy.sparse")) is not None and scipy.issparse(matrix):
            source = _from_scipy(op, matrix, dtype, device)
        else:
            source = _from_dense(op, "matrix", matrix, 0.0, type(self), dtype, device)
        if shape is not None and shape != source.shape:
            raise ValueError(f"{op}: 'shape' is {shape}, but the matrix has shape {source.shape}")
        vars(self).update(vars(self._converted(source)))

    @classmethod
    def _from_parts(cls, parts: tuple[Any, ...], shape: Any, dtype: Any, device: Any) -> SparseArray:
        op = cls.__name__
        if len(parts) != 2 or not isinstance(parts[1], tuple | list) or len(parts[1]) != 2:
            forms = "" if cls is coo_array else " or (data, indices, indptr)"
            raise TypeError(f"{op}: a tuple must be (data, (row, col)){forms}")
        return _from_coordinates(op, parts[0], parts[1], shape, dtype, device)

    @classmethod
    def _converted(cls, source: SparseArray) -> Self:
        """In this format. It may share memory with the source."""
        raise NotImplementedError

    def _copied(self, op: str, dtype: Any, device: Any) -> SparseArray:
        raise NotImplementedError

    @property
    def data(self) -> ff.DeviceArray:
        return self._data

    @data.setter
    def data(self, values: Any) -> None:
        self._data[...] = values

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._data.dtype

    @property
    def device(self) -> Any:
        return self._data.device

    @property
    def nnz(self) -> int:
        """The number of stored entries, zeros and duplicates included."""
        return self._data.size

    def __repr__(self) -> str:
        name = type(self).__name__
        return f"{name}(shape={self.shape}, nnz={self.nnz}, dtype={self.dtype}, device={self.device})"

    def to_dense(self) -> ff.DeviceArray:
        """A device array with all elements."""
        out = ff.zeros(self.shape, self.dtype, self.device)
        matrix = self if isinstance(self, CompressedArray) else csr_array._converted(self)
        target = out.T if isinstance(matrix, csc_array) else out
        spread_entries(matrix.indptr, matrix.indices, matrix.data, target, threads=matrix.nnz)
        return out

    def to_scipy(self) -> Any:
        """A copy on the host, in SciPy's class of the same name."""
        make = getattr(importlib.import_module("scipy.sparse"), f"{self.format}_array")
        return make(self._host_parts(), shape=self.shape)

    def _host_parts(self) -> tuple[Any, ...]:
        raise NotImplementedError


class coo_array(SparseArray):
    """Entries with a `row` and a `col` each, in any order. Duplicates add up.

    `matrix` is a dense or sparse matrix, or `(data, (row, col))` with a `shape`.
    """

    format = "coo"
    _row: ff.DeviceArray
    _col: ff.DeviceArray

    @classmethod
    def _of(cls, row: ff.DeviceArray, col: ff.DeviceArray, data: ff.DeviceArray, shape: Any) -> Self:
        made = object.__new__(cls)
        made._row, made._col, made._data, made._shape = row, col, data, shape
        return made

    @classmethod
    def _converted(cls, source: Any) -> Self:
        if isinstance(source, coo_array):
            return cls._of(source.row, source.col, source.data, source.shape)
        pair = source._pattern.entry_rows(), source.indices
        row, col = pair[::-1] if isinstance(source, csc_array) else pair
        return cls._of(row, col, source.data, source.shape)

    def _copied(self, op: str, dtype: Any, device: Any) -> SparseArray:
        device = device_for(device, self.data)
        row, col = ff.asarray(self.row, device=device), ff.asarray(self.col, device=device)
        return self._of(row, col, own_values(op, self.data, dtype, device, self.nnz), self.shape)

    def _host_parts(self) -> tuple[Any, ...]:
        return self.data.numpy(), (self.row.numpy(), self.col.numpy())

    @property
    def row(self) -> ff.DeviceArray:
        return self._row

    @property
    def col(self) -> ff.DeviceArray:
        return self._col

    @property
    def T(self) -> coo_array:
        """The transpose, which shares this one's memory."""
        return coo_array._of(self.col, self.row, self.data, self.shape[::-1])


class CompressedArray(SparseArray):
    """CSR or CSC. Indices ascend strictly within each row or column."""

    # 1 where the pattern's rows are the matrix's, and -1 where they are its columns.
    _direction: ClassVar[int]
    _pattern: Pattern

    @classmethod
    def _of(cls, pattern: Pattern, data: ff.DeviceArray) -> Self:
        """For ops, whose results need no check. `data` is contiguous, and is not copied."""
        made = object.__new__(cls)
        rows, cols = (pattern.rows, pattern.cols)[:: cls._direction]
        made._pattern, made._data, made._shape = pattern, data, (rows, cols)
        return made

    @classmethod
    def _from_parts(cls, parts: tuple[Any, ...], shape: Any, dtype: Any, device: Any) -> SparseArray:
        if len(parts) == 3:
            return cls._from_arrays(cls.__name__, parts, shape, dtype, device)
        return super()._from_parts(parts, shape, dtype, device)

    @classmethod
    def _from_arrays(cls, op: str, parts: tuple[Any, ...], shape: Any, dtype: Any, device: Any) -> Self:
        (rows, cols), device = checked_shape(op, shape)[:: cls._direction], device_for(device, *parts)
        indices = own_indices(op, "indices", parts[1], device)
        indptr = own_indices(op, "indptr", parts[2], device)
        data = own_values(op, parts[0], dtype, device, len(indices))
        is_sorted = check_compressed(op, indptr, indices, rows, cols)
        pattern = Pattern(indptr, indices, cols)
        if not is_sorted:
            pattern, data = compress(pattern.entry_rows(), indices, data, (rows, cols))
        return cls._of(pattern, data)

    @classmethod
    def _converted(cls, source: Any) -> Self:
        found: Compressed
        if isinstance(source, coo_array):
            source = source if cls._direction == 1 else source.T
            found = compress(source.row, source.col, source.data, source.shape)
        elif source.format == cls.format:
            found = source._pattern, source.data
        else:
            found = transpose(source._pattern, source.data)
        return cls._of(*found)

    def _copied(self, op: str, dtype: Any, device: Any) -> SparseArray:
        device, pattern = device_for(device, self.data), self._pattern
        if device is not self.device:
            indptr, indices = ff.asarray(self.indptr, device=device), ff.asarray(self.indices, device=device)
            pattern = Pattern(indptr, indices, pattern.cols)
        return self._of(pattern, own_values(op, self.data, dtype, device, self.nnz))

    def _host_parts(self) -> tuple[Any, ...]:
        return self.data.numpy(), self.indices.numpy(), self.indptr.numpy()

    @property
    def indptr(self) -> ff.DeviceArray:
        return self._pattern.indptr

    @property
    def indices(self) -> ff.DeviceArray:
        return self._pattern.indices


class csr_array(CompressedArray):
    """Compressed rows. Entries are sorted as it is made, and duplicates are summed.

    `matrix` is dense or sparse; or, with a `shape`, `(data, indices, indptr)` or `(data, (row, col))`.
    """

    format, _direction = "csr", 1

    @property
    def T(self) -> csc_array:
        """The transpose, which shares this one's memory."""
        return csc_array._of(self._pattern, self.data)


class csc_array(CompressedArray):
    """Compressed columns. It is made as a `csr_array` is."""

    format, _direction = "csc", -1

    @property
    def T(self) -> csr_array:
        """The transpose, which shares this one's memory."""
        return csr_array._of(self._pattern, self.data)


_CLASSES: dict[str, Any] = {each.format: each for each in (coo_array, csr_array, csc_array)}


def _from_coordinates(op: str, data: Any, pair: Any, shape: Any, dtype: Any, device: Any) -> coo_array:
    shape, device = checked_shape(op, shape), device_for(device, data, *pair)
    row, col = own_indices(op, "row", pair[0], device), own_indices(op, "col", pair[1], device)
    check_coordinates(op, row, col, shape)
    return coo_array._of(row, col, own_values(op, data, dtype, device, len(row)), shape)


def _from_scipy(op: str, matrix: Any, dtype: Any, device: Any) -> SparseArray:
    if matrix.ndim != 2:
        raise ValueError(f"{op}: 'matrix' must have two axes, not {matrix.ndim}")
    if matrix.format in ("csr", "csc"):
        kind: type[CompressedArray] = _CLASSES[matrix.format]
        return kind._from_arrays(
            op, (matrix.data, matrix.indices, matrix.indptr), matrix.shape, dtype, device
        )
    matrix = matrix.tocoo()
    return _from_coordinates(op, matrix.data, (matrix.row, matrix.col), matrix.shape, dtype, device)


def _from_dense(op: str, name: str, x: Any, threshold: float, kind: Any, dtype: Any, device: Any) -> Any:
    x = values_on(op, name, x, dtype, device_for(device, x))
    if x.ndim != 2:
        raise ValueError(f"{op}: '{name}' must have two axes, not {x.ndim}")
    if issubclass(kind, csc_array):
        return csc_array._of(*compress_dense(x.T, threshold))
    return csr_array._of(*compress_dense(x, threshold))


def from_dense(x: Any, threshold: float = 0.0, format: str = "csr") -> Any:
    """The elements with `abs(x) >= threshold`, and NaNs, but never zeros."""
    if not isinstance(threshold, numbers.Real):
        raise TypeError(f"from_dense: 'threshold' must be a number, not {type(threshold).__name__}")
    if math.isnan(threshold) or threshold < 0:
        raise ValueError(f"from_dense: 'threshold' must be at least 0, not {threshold}")
    if format not in _CLASSES:
        raise ValueError(f"from_dense: 'format' must be 'coo', 'csr' or 'csc', not {format!r}")
    kind = _CLASSES[format]
    return kind._converted(_from_dense("from_dense", "x", x, float(threshold), kind, None, None))


def check_sparse(op: str, name: str, matrix: Any) -> None:
    if not isinstance(matrix, SparseArray):
        found = f"{type(matrix).__module__}.{type(matrix).__name__}".removeprefix("builtins.")
        raise TypeError(f"{op}: '{name}' must be one of fourfold's sparse arrays, not {found}")


def as_csr(op: str, name: str, matrix: Any) -> csr_array:
    """An op's argument, which is converted if it has another format."""
    if type(matrix) is csr_array:
        return matrix
    check_sparse(op, name, matrix)
    return csr_array._converted(matrix)


def operands(op: str, matrix: SparseArray, **arrays: Any) -> ff.Operands:
    """An op's dense arguments on the matrix's device, and last in `arrays`, its `data`.

    They alone decide the kind of the result.
    """
    with matrix.device:
        call = ff.Operands(op, **arrays)
    if call.device is not matrix.device:
        raise ff.DeviceError(f"{op}: the sparse matrix is on {matrix.device}, but an array on {call.device}")
    call.arrays.append(matrix.data)
    return call


def check_alike(op: str, a: SparseArray, b: SparseArray) -> None:
    if a.device is not b.device:
        raise ff.DeviceError(f"{op}: 'a' is on {a.device}, but 'b' on {b.device}")
    if a.dtype != b.dtype:
        raise TypeError(f"{op}: 'b' must hold {a.dtype}, as 'a' does, not {b.dtype}")
