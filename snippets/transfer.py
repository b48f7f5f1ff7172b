"""Copy ordinary arrays to and from the GPU at close to the speed of pinned memory.

This file turns NumPy, PyTorch, CuPy, JAX and numba arrays into spans of bytes. `transfer.c`, which
must be beside it, moves them on several threads. It is compiled at first need, and cached.

From Pagelocked, MIT licence. Needs NumPy and cuda-bindings, and numba-cuda to make a numba array.
"""

import copy
import ctypes
import functools
import hashlib
import math
import mmap
import operator
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
import warnings
from array import array as packed_integers
from collections import UserDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

_SHORTEST_ROW = 64  # bytes; an array with shorter ones is packed first
_PAUSE_AFTER_MS = 200  # the engine then returns for a moment, so that Ctrl-C is heard
_PAUSED, _MOST_THREADS, _LAST_DEFAULT_STREAM = -1, 16, 2
_CONTAINERS = list, tuple, Mapping
_SIMPLE_DTYPES = frozenset(map(np.dtype, "?" + np.typecodes["AllInteger"] + "efdFD"))
_NO_OUT: Any = object()


def upload(host: Any, out: Any = None, *, threads: int | None = None, stream: Any = None) -> Any:
    """Copies `host` into the device array `out`, or a new one, and returns that, complete.

    A new one is numba's, or PyTorch's for a tensor of a dtype that NumPy lacks.
    """
    if threads is None and stream is None and _is_simple(host):
        out = _new_numba_array(host.shape, host.dtype, "C") if out is None else out
        if _copy_simply(host, _on_gpu(out, None), True):
            return out
    transfer = _Transfer(True, threads, stream)
    out = transfer.add_upload(_source_on_host(host), out, keep_library=False)
    transfer.run()
    return out


def download(
    device: Any, out: Any = None, *, threads: int | None = None, stream: Any = None
) -> Any:
    """Copies `device` into the host array `out`, or a new one, and returns that, complete.

    A new one is NumPy's, or PyTorch's for a tensor of a dtype that NumPy lacks.
    """
    if not (source := _on_gpu(device, None if stream is None else _stream_handle(stream))):
        raise TypeError(f"`device` must be an array on the GPU, not {type(device).__name__}.")
    if threads is None and stream is None and isinstance(source.dtype, np.dtype):
        host = np.empty(source.shape, source.dtype) if out is None and not source.strides else out
        if _is_simple(host) and _copy_simply(host, source, False):
            return host
    transfer = _Transfer(False, threads, stream)
    out = transfer.add_download(source, out, keep_library=False)
    transfer.run()
    return out


def upload_all(
    tree: Any, out: Any = None, *, threads: int | None = None, stream: Any = None
) -> Any:
    """Uploads every host array in nested dicts, lists and tuples. Tensors come back as tensors."""
    return _Transfer(True, threads, stream).run_on_tree(tree, out)


def download_all(
    tree: Any, out: Any = None, *, threads: int | None = None, stream: Any = None
) -> Any:
    """Downloads every GPU array in nested dicts, lists and tuples. Tensors come back as tensors."""
    return _Transfer(False, threads, stream).run_on_tree(tree, out)


def release() -> None:
    """Frees the staging memory and stops the threads. A later transfer starts them again."""
    if _engine.cache_info().currsize and (engine := _engine()):
        engine.transfer_release()
    _warn_once.cache_clear()


# --- Arrays, whatever their library ---


class _Array(NamedTuple):
    owner: Any
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes; None for C order
    dtype: Any  # NumPy's or PyTorch's
    writable: bool
    stream: int | None = None  # one of its own, if it names any
    capsule: Any = None  # DLPack's hold on the memory

    def steps(self) -> tuple[int, ...]:
        return self.strides or _packed(self.shape, range(len(self.shape)), self.dtype.itemsize)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_and_ndim", ctypes.c_int32 * 3),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def _is_tensor(array: Any) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def _from_tensor(tensor: Any) -> _Array:
    """Not through DLPack, which costs PyTorch more than copying a small tensor does."""
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        address = 0
    if tensor.is_quantized or tensor.is_nested or (not address and tensor.numel()):
        raise TypeError("A sparse, quantized, nested or distributed tensor cannot be copied.")
    shape, dtype, is_contiguous = tensor.shape, tensor.dtype, tensor.is_contiguous()
    # Asking lets go of Python's lock. Only `conj()` is lazy, and its `imag`, which has gaps.
    may_be_lazy = dtype.is_complex or not is_contiguous or tensor.numel() == 1
    if may_be_lazy and (tensor.is_conj() or tensor.is_neg()):
        raise ValueError("The tensor is a lazy view: call .resolve_conj().resolve_neg() on it.")
    if is_contiguous:
        return _Array(tensor, address, shape, None, dtype, True)
    strides = tuple(step * dtype.itemsize for step in tensor.stride())
    repeats = any(n > 1 and not step for n, step in zip(shape, strides, strict=True))
    return _Array(tensor, address, shape, strides, dtype, not repeats)


def _on_host(array: Any) -> _Array | None:
    if isinstance(array, np.ndarray):
        if type(array) is not np.ndarray and np.ma.isMaskedArray(array):
            return None
        plain = np.asarray(array)
        strides = None if plain.flags.c_contiguous else plain.strides
        return _Array(
            plain, plain.ctypes.data, plain.shape, strides, plain.dtype, plain.flags.writeable
        )
    return _from_tensor(array) if _is_tensor(array) and array.is_cpu else None


def _on_gpu(array: Any, stream: int | None) -> _Array | None:
    if _is_tensor(array):
        return _from_tensor(array) if array.is_cuda else None
    interface = getattr(array, "__cuda_array_interface__", None)
    dtype = getattr(array, "dtype", None)  # numba's interface omits a struct's fields
    # Only version 3 of that interface says what to wait for. JAX has 2, or none for bfloat16.
    is_older = not interface or (isinstance(dtype, np.dtype) and interface.get("version", 0) < 3)
    if is_older and _dlpack_says_gpu(array):
        return _from_dlpack(array, stream, bool(interface and not interface["data"][1]))
    if not interface:
        return None
    if not isinstance(dtype, np.dtype):
        fields = interface.get("descr", ())
        given, dtype = dtype, np.dtype(fields if len(fields) > 1 else interface["typestr"])
        if dtype.kind == "V" and not dtype.names:
            raise TypeError(f"NumPy has no {given or dtype}: view the array as integers.")
    if dtype.hasobject or interface.get("mask") is not None:
        raise TypeError("The device array holds Python objects or a mask, which cannot be copied.")
    strides = interface.get("strides")
    if not strides and 0 in getattr(array, "strides", ()):
        strides = array.strides  # numba's interface calls a broadcast array contiguous
    (address, read_only), shape = interface["data"], tuple(interface["shape"])
    strides = tuple(strides) if strides else None
    named = interface.get("stream")  # CuPy names a default one even if another did the writing
    own_stream = named if named and named > _LAST_DEFAULT_STREAM else None
    return _Array(array, address, shape, strides, dtype, not read_only, own_stream)


def _dlpack_says_gpu(array: Any) -> bool:
    try:
        return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in (2, 13)
    except TypeError:  # Arrow's, for booleans, dates and missing values
        return False


def _from_dlpack(array: Any, stream: int | None, writable: bool) -> _Array:
    capsule, dtype = array.__dlpack__(stream=stream or None), np.dtype(array.dtype)
    signature = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)
    tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor").contents
    if tensor.bits * tensor.lanes != 8 * dtype.itemsize:
        raise TypeError(f"Elements of {dtype} share their bytes: view the array as integers.")
    shape, address = tuple(array.shape), (tensor.data or 0) + tensor.byte_offset
    steps = tensor.strides[: len(shape)] if tensor.strides else []
    strides = tuple(step * dtype.itemsize for step in steps) or None
    return _Array(array, address, shape, strides, dtype, writable, None, capsule)


def _source_on_host(host: Any) -> _Array:
    if not (source := _on_host(host)):
        if _is_tensor(host) and not host.is_cuda:
            raise TypeError(f"A tensor on the device {host.device} cannot be uploaded.")
        if _on_gpu(host, None):
            raise TypeError("`host` is already on the GPU.")
        converted = np.asarray(host)
        _refuse_losses(host, converted.dtype)
        return _source_on_host(converted)
    if isinstance(dtype := source.dtype, np.dtype):
        if dtype.hasobject:
            raise TypeError("An array of Python objects cannot be used on a GPU.")
        # `isnative` overlooks a field that is itself an array.
        if (dtype.names or not dtype.isnative) and dtype != dtype.newbyteorder("="):
            return source._replace(dtype=dtype.newbyteorder("="))  # packing will convert it
    return source


def _refuse_losses(data: Any, dtype: np.dtype) -> None:
    """NumPy finds one dtype for a list or a table, and says nothing of what does not fit it."""
    if np.ma.isMaskedArray(data):
        raise TypeError("The mask would be lost: upload `host.filled()`.")
    if dtype.hasobject:
        return
    if isinstance(data, list | tuple):
        exact = dtype.type, {"b": bool, "f": float, "c": complex}.get(dtype.kind)
        safe_ints = {"i": math.inf, "u": math.inf, "f": 2**53}.get(dtype.kind, -1)
        parts: Any = (
            part
            for part in data
            if type(part) not in exact and not (type(part) is int and abs(part) <= safe_ints)
        )
    elif hasattr(data, "columns"):  # of pandas, Arrow or Polars
        columns = getattr(data, "itercolumns", None) or getattr(data, "iter_columns", None)
        parts = columns() if columns else (column for _, column in data.items())
    else:
        own, kind = np.asarray(data), getattr(data, "dtype", None) or getattr(data, "type", "")
        missing = data.isna().any() if hasattr(data, "isna") else getattr(data, "null_count", 0)
        if not isinstance(kind, np.dtype) and (missing() if callable(missing) else missing):
            raise ValueError(f"The missing values of this {kind} column would be lost: fill them.")
        if own.dtype != dtype and not _survives(own, dtype):
            raise ValueError(f"Values of {own.dtype} would change as {dtype}: convert them first.")
        return
    for part in parts:
        _refuse_losses(part, dtype)


def _survives(values: np.ndarray, dtype: np.dtype) -> bool:
    if dtype.kind in "SU":
        return values.dtype.kind == dtype.kind
    if values.dtype.kind not in "iumM":  # floats are only ever widened
        return True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return bool(values.astype(dtype).astype(values.dtype).tobytes() == values.tobytes())


@functools.cache
def _dtype_key(dtype: Any) -> Any:
    """Equal for the same dtype in NumPy, ml_dtypes and PyTorch."""
    return (dtype,) if getattr(dtype, "names", None) else str(dtype).removeprefix("torch.")


@functools.cache
def _numpy_dtype(dtype: Any) -> np.dtype | None:
    if isinstance(dtype, np.dtype):
        return dtype
    name = _dtype_key(dtype)
    is_in_numpy = re.fullmatch(r"bool|(u?int|float)(8|16|32|64)|complex(64|128)", name)
    return np.dtype(name) if is_in_numpy else None


def _packed(shape: tuple[int, ...], slowest_first: Any, step: int) -> tuple[int, ...]:
    strides = [0] * len(shape)
    for axis in slowest_first[::-1]:
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def _is_c_order(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    packed = _packed(shape, range(len(shape)), itemsize)
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, packed, strict=True))


def _new_on_host(like: _Array, dtype: Any) -> Any:
    """With its axes in the same order in memory, so that nothing has to be rearranged."""
    shape, steps = tuple(like.shape), like.strides
    if isinstance(dtype, np.dtype) and (not steps or 0 in shape):
        return np.empty(shape, dtype)
    axes = sorted(range(len(shape)), key=lambda axis: -steps[axis] if steps else axis)
    if isinstance(dtype, np.dtype):
        return np.ndarray(shape, dtype, strides=_packed(shape, axes, dtype.itemsize))
    strides = _packed(shape, axes, 1)
    tensor = sys.modules["torch"].empty_strided(shape, strides, dtype=dtype, device="cpu")
    if tensor.nbytes >= 2**22 and (engine := _engine()):  # as NumPy does: far fewer page faults
        start = ctypes.c_void_p(tensor.data_ptr() & -mmap.PAGESIZE)
        engine.madvise(start, ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)
    return tensor


def _spans(host: _Array, device: _Array, least_row: int, least_span: int) -> list[int] | None:
    """Rows that are contiguous at both ends, as `transfer_span`s' fields. None if too short."""
    row = host.dtype.itemsize
    if not (host.strides or device.strides):
        return [host.address, device.address, math.prod(host.shape) * row, 1, 0, 0]
    every_axis = zip(device.steps(), host.steps(), host.shape, strict=True)
    axes = sorted((axis for axis in every_axis if axis[2] > 1), reverse=True)
    if axes and axes[-1][0] <= 0:
        return None
    while axes and axes[-1][:2] == (row, row):
        row *= axes.pop()[2]
    device_pitch, host_pitch, rows = axes.pop() if axes else (0, 0, 1)
    while axes and axes[-1][:2] == (rows * device_pitch, rows * host_pitch):
        rows *= axes.pop()[2]
    if (rows > 1 and row < least_row) or (axes and row * rows < least_span):
        return None
    starts = [(host.address, device.address)]
    for there, here, length in axes:
        starts = [(h + n * here, d + n * there) for h, d in starts for n in range(length)]
    return [field for start in starts for field in (*start, row, rows, host_pitch, device_pitch)]


def _has_gaps(dtype: Any) -> bool:
    """What looks like padding may be the other fields of a view such as `records[["x"]]`."""
    names = getattr(dtype, "names", None)
    return names is not None and sum(dtype[name].itemsize for name in names) < dtype.itemsize


# --- One transfer ---


def _is_simple(host: Any) -> bool:
    return type(host) is np.ndarray and host.flags.c_contiguous and host.dtype in _SIMPLE_DTYPES


def _copy_simply(host: np.ndarray, device: _Array | None, upward: bool) -> bool:
    """A short cut, since a `_Transfer` takes as long as copying a small array. False if unsure."""
    if not device or device.strides or device.dtype is not host.dtype or device.shape != host.shape:
        return False
    if not (device.writable if upward else host.flags.writeable) or not host.size:
        return False
    span = packed_integers("q", (host.ctypes.data, device.address, host.nbytes, 1, 0, 0))
    _copy(span, upward, None, device.stream)
    return True


class _Transfer:
    """Collects copies, and checks them all before `run` writes anything."""

    def __init__(self, upward: bool, threads: int | None, stream: Any) -> None:
        if threads is not None and operator.index(threads) < 1:
            raise ValueError(f"`threads` must be at least 1, not {threads}.")
        self.upward, self.threads, self.stream = upward, threads, stream
        self.handle = None if stream is None else _stream_handle(stream)
        self.tensor_class = getattr(sys.modules.get("torch"), "Tensor", None)
        # These two are by destination, so that tied weights are written once.
        self.spans: dict[Any, Sequence[int]] = {}
        self.unpacking: dict[Any, tuple[Any, Any]] = {}  # a host array, and its values
        self.in_use: list[Any] = []
        self.written_tensors: list[Any] = []
        self.named_streams: set[int | None] = set()
        self.results: dict[Any, tuple[Any, _Array]] = {}  # by source, so that they stay tied

    def add_upload(self, host: _Array, out: Any, keep_library: bool) -> Any:
        if out is None:
            out = self._new_on_gpu(host, keep_library)
        if not (device := _on_gpu(out, self.handle)):
            raise TypeError(f"`out` must be an array on the GPU, not {type(out).__name__}.")
        self._add(host, device, device, must_pack=host.dtype is not host.owner.dtype)
        return out

    def add_download(self, device: _Array, out: Any, keep_library: bool) -> Any:
        if is_new := out is None:
            dtype = None if keep_library else _numpy_dtype(device.dtype)
            out = _new_on_host(device, device.dtype if dtype is None else dtype)
        if not (host := _on_host(out)):
            kind = type(out).__name__
            raise TypeError(f"`out` must be a NumPy array or a CPU tensor, not {kind}.")
        self._add(host, device, host, must_pack=not is_new and _has_gaps(host.dtype))
        return out

    def run_on_tree(self, tree: Any, out: Any) -> Any:
        if hasattr(tree, "state_dict") and not isinstance(tree, _CONTAINERS):
            raise TypeError(f"Pass the {type(tree).__name__}'s `state_dict()`, not the object.")
        result = self._add_tree(tree, _NO_OUT if out is None else out, ())
        self.run()
        return result

    def run(self) -> None:
        if self.written_tensors:  # or a backward pass would use the new values, and not know
            mark_as_changed = sys.modules["torch"].autograd.graph.increment_version
            for tensor in self.written_tensors:
                mark_as_changed(tensor)
        stream = self.handle
        if stream is None and len(self.named_streams) == 1:
            [stream] = self.named_streams
        elif stream is None:  # waiting for the context would miss a stream of another GPU
            for named in filter(None, self.named_streams):
                _check(driver.cuStreamSynchronize(named))
        table = packed_integers("q", [*chain.from_iterable(self.spans.values())])
        if table:
            _copy(table, self.upward, self.threads, stream)
        for destination, values in self.unpacking.values():
            _assign(destination, values)

    def _add(self, host: _Array, device: _Array, out: _Array, must_pack: bool = False) -> None:
        _check_match(host, device, out)
        if 0 in host.shape:
            return
        shortest = 2**18 if host.strides and not _engine() else _SHORTEST_ROW
        if must_pack or not (spans := _spans(host, device, shortest, 64 * shortest)):
            packed: Any = _on_host(_new_on_host(device, host.dtype))
            if not (spans := _spans(packed, device, _SHORTEST_ROW, _SHORTEST_ROW)):
                raise ValueError(
                    "The device array is reversed, broadcast or strided in short rows: "
                    "make it contiguous."
                )
            if self.upward:
                stream = device.stream if self.handle is None else self.handle
                with _after_earlier_work(device.address, stream):  # which may be writing `host`
                    _assign(packed.owner, host.owner)
            host = packed
        key = out[1:5] if out.strides else (out.address, math.prod(out.shape) * out.dtype.itemsize)
        self.spans[key] = spans
        self.unpacking.pop(key, None)
        if not self.upward and host is not out:
            self.unpacking[key] = out.owner, host.owner
        self.in_use += host, device
        self.named_streams.add(device.stream)
        if not isinstance(out.dtype, np.dtype):
            self.written_tensors.append(out.owner)

    def _add_plain_tensors(self, source: Any, out: Any) -> bool:
        """A short cut, since `_add` takes longer than copying a small tensor. False if unsure."""
        host, device = (source, out) if self.upward else (out, source)
        dtype, shape = host.dtype, host.shape
        if not (host.is_cpu and device.is_cuda and device.dtype is dtype and not dtype.is_complex):
            return False
        if host.is_quantized or not (host.is_contiguous() and device.is_contiguous()):
            return False
        here, there, size = host.data_ptr(), device.data_ptr(), host.nbytes
        if not (here and there and size > dtype.itemsize and device.shape == shape):
            return False
        self.spans[key := (there if self.upward else here, size)] = here, there, size, 1, 0, 0
        self.unpacking.pop(key, None)
        self.named_streams.add(None)
        self.written_tensors.append(out)
        self.in_use.append(source)
        return True

    def _add_tree(self, tree: Any, out: Any, path: tuple[Any, ...]) -> Any:
        if type(tree) is type(out) is self.tensor_class:
            try:
                if self._add_plain_tensors(tree, out):
                    return out
            except RuntimeError:  # sparse or nested, which the long way explains
                pass
        if not isinstance(tree, _CONTAINERS):
            try:
                return self._add_leaf(tree, out)
            except (TypeError, ValueError) as error:
                where = "".join(f"[{key!r}]" for key in path)
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"tree{where}: {error}") from None
        keys = _keys(tree)
        if out is not _NO_OUT and (unpaired := {*keys} ^ {*_keys(out)}):
            where = "".join(f"[{key!r}]" for key in (*path, min(unpaired, key=str)))
            raise ValueError(f"Only one of `tree` and `out` has {where}.")
        items = {
            key: self._add_tree(tree[key], out if out is _NO_OUT else out[key], (*path, key))
            for key in keys
        }
        if isinstance(out, _CONTAINERS) and all(out[key] is items[key] for key in keys):
            return out
        if isinstance(tree, tuple):
            is_unchanged = all(map(operator.is_, tree, items.values()))
            return tree if is_unchanged else getattr(tree, "_make", type(tree))([*items.values()])
        if not isinstance(tree, dict | UserDict | list):  # frozen, or a file such as `np.load`'s
            return items
        result = copy.copy(tree)  # keeps its class, and a state_dict's metadata
        for key, item in items.items():
            result[key] = item
        return result

    def _add_leaf(self, leaf: Any, out: Any) -> Any:
        source = None
        if not self.upward:
            source = None if isinstance(leaf, type) else _on_gpu(leaf, self.handle)
        elif not leaf.is_cuda if _is_tensor(leaf) else isinstance(leaf, np.ndarray):
            source = _source_on_host(leaf)
        elif (jax := sys.modules.get("jax")) and isinstance(leaf, jax.Array):
            if not _dlpack_says_gpu(leaf) and out is _NO_OUT:  # only JAX may write its arrays
                return jax.device_put(leaf, jax.local_devices(backend="gpu")[0]).block_until_ready()
            source = None if _dlpack_says_gpu(leaf) else _source_on_host(leaf)
        if not source or (self.upward and not source.shape and _on_host(out)):
            return leaf if out is _NO_OUT or out is leaf else self._keep_in_place(leaf, out)
        add = self.add_upload if self.upward else self.add_download
        if out is None:
            raise TypeError("`out` has None in the place of this array.")
        if out is not _NO_OUT:
            return add(source, out, True)
        key = source[1:4], source.owner.dtype if self.upward else source.dtype
        if key not in self.results or not source.address:
            self.results[key] = add(source, None, True), source
        return self.results[key][0]

    def _keep_in_place(self, leaf: Any, out: Any) -> Any:
        """For a leaf that does not cross the link, such as an optimiser's step on the CPU."""
        source, target = _on_host(leaf), _on_host(out)
        if not (target or _keys(out) or _on_gpu(out, self.handle)):
            return leaf
        if not (source and target) or _is_tensor(leaf) != _is_tensor(out):
            verb = "upload" if self.upward else "download"
            raise TypeError(f"`out` has more to fill here, but `tree` has no array to {verb}.")
        _check_match(source, target, target)
        self.unpacking[target[1:5]] = target.owner, source.owner
        return out

    def _new_on_gpu(self, host: _Array, keep_library: bool) -> Any:
        dtype = None if keep_library and _is_tensor(host.owner) else _numpy_dtype(host.dtype)
        if dtype is not None:
            reversed_shape, steps = host.shape[::-1], host.strides
            is_fortran = steps and _is_c_order(reversed_shape, steps[::-1], dtype.itemsize)
            return _new_numba_array(tuple(host.shape), dtype, "F" if is_fortran else "C")
        torch = sys.modules["torch"]
        if self.handle is None:
            return torch.empty_like(host.owner, device="cuda")
        stream = self.stream
        if not isinstance(stream, torch.cuda.Stream):
            is_default = self.handle <= _LAST_DEFAULT_STREAM
            stream = (
                torch.cuda.default_stream()
                if is_default
                else torch.cuda.ExternalStream(self.handle)
            )
        with torch.cuda.stream(stream):  # another stream's memory may still be in use there
            out = torch.empty_like(host.owner, device="cuda")
        out.record_stream(torch.cuda.current_stream(out.device))
        return out


def _new_numba_array(shape: tuple[int, ...], dtype: np.dtype, order: str) -> Any:
    with _using(_callers_context()):
        from numba import cuda

        return cuda.device_array(shape, dtype, order=order)


def _keys(container: Any) -> Any:
    if isinstance(container, Mapping):
        return container.keys()
    return range(len(container) if isinstance(container, _CONTAINERS) else 0)


def _check_match(host: _Array, device: _Array, out: _Array) -> None:
    if host.shape != device.shape or _dtype_key(host.dtype) != _dtype_key(device.dtype):
        source = host if out is device else device
        raise ValueError(
            f"`out` does not match: the source is {source.dtype} of shape {tuple(source.shape)}, "
            f"and `out` is {out.dtype} of shape {tuple(out.shape)}."
        )
    if not out.writable:
        raise ValueError("`out` is read-only.")


def _assign(destination: Any, values: Any) -> None:
    if isinstance(destination, np.ndarray):
        destination[...] = values
    else:
        destination.detach().copy_(values.detach())


def _stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle).__name__ in ("int", "CUstream", "cudaStream_t") and int(handle) >= 0:
        return int(handle)
    raise TypeError(f"`stream` must be a CUDA stream or its handle, not {stream!r}.")


# --- The engine ---


def _copy(table: packed_integers, upward: bool, threads: int | None, stream: int | None) -> None:
    """`table` is an array of `transfer_span`. With no stream, it waits for the whole context."""
    if not (engine := _engine()):
        return _copy_plainly(table, upward, stream)
    if threads is None and (quotas := _cpu_quotas()) and min(quotas) < _MOST_THREADS:
        threads = min(*quotas, len(os.sched_getaffinity(0)))
    count = min(threads, _MOST_THREADS) if threads else 0
    options = _Options(stream, stream is not None, count, _PAUSE_AFTER_MS)
    call = engine.transfer_upload if upward else engine.transfer_download
    while (error := call(table.buffer_info()[0], len(table) // 6, options)) == _PAUSED:
        pass
    if error:
        _fail(driver.CUresult(error))
    if options.refusal:
        _warn_once(f"CUDA refused to pin memory ({driver.CUresult(options.refusal).name})")


class _Options(ctypes.Structure):
    _fields_ = (
        ("stream", ctypes.c_void_p),
        ("use_stream", ctypes.c_int),
        ("threads", ctypes.c_int),
        ("pause_after_ms", ctypes.c_int),
        ("refusal", ctypes.c_int),
        ("moved", ctypes.c_size_t),
    )


@functools.cache
def _engine() -> Any:
    """The compiled `transfer.c`, or None."""
    try:
        engine = _find_or_build(Path(__file__).resolve().with_name("transfer.c"))
    except (OSError, subprocess.SubprocessError, NameError) as error:  # a notebook has no file
        _warn_once(f"transfer.c could not be built ({getattr(error, 'stderr', None) or error})")
        return None
    for call in (engine.transfer_upload, engine.transfer_download):
        call.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.POINTER(_Options)
    return engine


def _find_or_build(source: Path) -> ctypes.CDLL:
    if sys.platform != "linux":
        raise OSError("it needs Linux")
    prebuilt = source.with_name("libtransfer.so")
    if prebuilt.exists() and not source.exists():
        return _load(prebuilt)
    with suppress(OSError):
        if prebuilt.stat().st_mtime >= source.stat().st_mtime:
            return _load(prebuilt)
    code, system = source.read_bytes(), (platform.machine(), platform.libc_ver())
    name = f"transfer-{hashlib.sha256(code + repr(system).encode()).hexdigest()[:16]}.so"
    with suppress(OSError, RuntimeError, subprocess.CalledProcessError):  # no home that will do
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pagelocked")
        cache.mkdir(0o700, parents=True, exist_ok=True)
        return _load(_built(code, cache / name))
    with tempfile.TemporaryDirectory() as folder:
        return _load(_built(code, Path(folder, name)))


def _built(code: bytes, library: Path) -> Path:
    """The file ends in its own checksum, since loading a damaged one could crash the process."""
    _require_private(library.parent.stat(), library.parent)
    with suppress(OSError):
        _require_private(library.stat(), library)
        if hashlib.sha256((cached := library.read_bytes())[:-32]).digest() == cached[-32:]:
            return library
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        draft, compiler = Path(folder, library.name), shlex.split(os.environ.get("CC") or "cc")
        flags = ["-std=c11", "-O2", "-shared", "-fPIC", "-xc", "-", "-ldl", "-lpthread", "-o"]
        text = code.decode("utf-8-sig", "replace")
        subprocess.run(
            [*compiler, *flags, draft],
            input=text,
            encoding="utf-8",
            errors="replace",
            capture_output=True,
            check=True,
        )
        draft.write_bytes((built := draft.read_bytes()) + hashlib.sha256(built).digest())
        draft.chmod(0o700)
        return draft.replace(library)  # at once, since other processes may be doing the same


def _load(library: Path) -> ctypes.CDLL:
    """Through the open folder that was checked, so that nobody can put another in its place."""
    folder = os.open(library.parent, os.O_RDONLY)
    try:
        _require_private(os.stat(folder), library.parent)  # noqa: PTH116
        path = Path(f"/proc/self/fd/{folder}", library.name)
        _require_private(path.lstat(), library)  # a symbolic link fails this too
        return ctypes.CDLL(str(path))  # the folder stays open: the loader remembers this name
    except OSError:
        os.close(folder)
        raise


def _require_private(status: os.stat_result, path: Path) -> None:
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022:
        raise PermissionError(f"other users can write {path}")


@functools.cache
def _warn_once(cause: str) -> None:
    warnings.warn(f"{cause}: using plain, slower copies.", RuntimeWarning, stacklevel=1)


def _copy_plainly(table: Sequence[int], upward: bool, stream: int | None) -> None:
    for at in range(0, len(table), 6):
        host, device, size, rows, host_pitch, device_pitch = table[at : at + 6]
        with _after_earlier_work(device, stream) as carrier:
            for row in range(rows):
                here, there = host + row * host_pitch, device + row * device_pitch
                _copy_row(here, there, size, upward, carrier)


def _copy_row(host: int, device: int, size: int, upward: bool, stream: int) -> None:
    def copy_with(address: int) -> Any:
        ends = (device, address) if upward else (address, device)
        try:
            queued = driver.cuMemcpyAsync(*ends, size, stream)
        finally:
            finished = driver.cuStreamSynchronize(stream)
        return queued if queued[0] else finished

    if (result := copy_with(host))[0] == driver.CUresult.CUDA_ERROR_INVALID_VALUE:
        # CUDA refuses an array that starts in pinned memory and runs past its end.
        unpinned = np.empty(size, np.uint8)
        ctypes.memmove(unpinned.ctypes.data, host, size if upward else 0)
        result = copy_with(unpinned.ctypes.data)
        ctypes.memmove(host, unpinned.ctypes.data, 0 if upward or result[0] else size)
    _check(result)


@contextmanager
def _after_earlier_work(address: int, stream: int | None) -> Iterator[int]:
    """Waits as the engine does, in the context that owns the address. Gives a stream to copy on."""
    names = driver.CUpointer_attribute
    error, context = driver.cuPointerGetAttribute(names.CU_POINTER_ATTRIBUTE_CONTEXT, address)
    with ExitStack() as stack:
        if error or not int(context):  # memory from a pool belongs to a GPU, not to a context
            error, gpu = driver.cuPointerGetAttribute(
                names.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address
            )
            if error:
                _fail(error)
            context = _check(driver.cuDevicePrimaryCtxRetain(gpu))
            stack.callback(driver.cuDevicePrimaryCtxRelease, gpu)
        stack.enter_context(_using(context))
        if stream is not None:
            _check(driver.cuStreamSynchronize(stream))
        if stream is None or (
            stream > _LAST_DEFAULT_STREAM
            and int(_check(driver.cuStreamGetCtx(stream))) != int(context)
        ):
            stream = 0
            _check(driver.cuCtxSynchronize())
        yield stream


def _fail(error: Any) -> None:
    if error == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise RuntimeError("CUDA cannot be used after fork: start the process with 'spawn'.")
    _check((error,))


@functools.cache
def _cpu_quotas(root: Path = Path("/")) -> list[int]:
    """In whole cores: a container's limit, and those of the cgroups above this process."""
    groups, quotas = [Path()], []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                groups += [Path(path.lstrip("/")), *Path(path.lstrip("/")).parents]
    for group in groups:
        version_2 = [root / "sys/fs/cgroup" / group / "cpu.max"]
        version_1 = [
            root / "sys/fs/cgroup/cpu" / group / f"cpu.cfs_{name}_us"
            for name in ("quota", "period")
        ]
        for files in (version_2, version_1):
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = (int(word) for file in files for word in file.read_text().split())
                quotas += [max(1, quota // period)] if quota > 0 else []
    return quotas


def _callers_context() -> Any:
    """This thread's; else that of a GPU which the process already uses; else GPU 0's."""
    error, context = driver.cuCtxGetCurrent()
    if not error and int(context):
        return context
    error = driver.cuInit(0)[0]
    if error == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise RuntimeError("CUDA cannot be used after fork: start the process with 'spawn'.")
    _check((error,))
    return (_open_contexts() or [_check(driver.cuDevicePrimaryCtxRetain(0))])[0]


def _open_contexts() -> list[Any]:
    """The primary contexts that are in use. Their users keep them alive, so none is held here."""
    contexts = []
    for gpu in range(_check(driver.cuDeviceGetCount())):
        if _check(driver.cuDevicePrimaryCtxGetState(gpu)):
            contexts.append(_check(driver.cuDevicePrimaryCtxRetain(gpu)))
            driver.cuDevicePrimaryCtxRelease(gpu)
    return contexts


@contextmanager
def _using(context: Any) -> Iterator[None]:
    _check(driver.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def _check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"CUDA reported {result[0].name}.")
    return result[-1]
