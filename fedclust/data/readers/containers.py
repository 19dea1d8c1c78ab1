"""The variables of .mat and .npz files, as plain arrays."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse

from fedclust.data.readers.dataset import require_size
from fedcv.errors import FedCVError

Variables = dict[str, Any]
"""By name: a dense or sparse array, an array of text, or a list for a cell. A struct's fields are ``name.field``."""


@dataclass(frozen=True)
class Opaque:
    """A MATLAB object, such as a categorical, string or table, whose format is not published."""

    kind: str


def read_variables(path: Path) -> Variables:
    try:
        found = (_read_npz if path.suffix.lower() == ".npz" else _read_hdf5 if _is_hdf5(path) else _read_mat)(path)
    except FedCVError:
        raise
    except Exception as error:  # the three libraries raise a dozen types for a damaged file
        raise FedCVError(
            f"Cannot read {path}: it is damaged, or is not a {path.suffix} file ({error}). Save it again: in MATLAB "
            "with save -v7 or -v7.3, or in Python with numpy.savez."
        ) from error
    return _flatten(found)


def _is_hdf5(path: Path) -> bool:
    """MATLAB puts a header of 512 bytes before the signature, and Octave puts none."""
    with path.open("rb") as stream:
        start = stream.read(520)
    return b"\x89HDF\r\n\x1a\n" in (start[:8], start[512:])


def _flatten(found: Variables, prefix: str = "") -> Variables:
    flat: Variables = {}
    for name, value in found.items():
        flat |= _flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def _read_npz(path: Path) -> Variables:
    with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
        assert file.zip is not None
        require_size(path, sum(entry.file_size for entry in file.zip.infolist()) // 8)
        found = {}
        for name in file.files:
            try:
                found[name] = np.asarray(file[name])
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                raise FedCVError(
                    f"{path}: {name} holds Python objects, and reading those could run code. Save each view as a "
                    "numeric array of its own, and text with dtype=str."
                ) from None
        return found


def _read_mat(path: Path) -> Variables:
    with suppress(TypeError):  # SciPy cannot list a file that holds an object
        require_size(path, sum(math.prod(shape) for _, shape, kind in scipy.io.whosmat(path) if kind != "sparse"))
    found = {}
    for name, value in scipy.io.loadmat(path).items():
        if isinstance(value, scipy.io.matlab.MatlabOpaque) and name == "None":
            name = value[0][0].decode()
        if not name.startswith("__"):
            found[name] = _plain(value)
    return found


def _plain(value: Any) -> Any:
    if scipy.sparse.issparse(value):
        return value
    if isinstance(value, scipy.io.matlab.MatlabOpaque):
        kind = value[0][-2]
        return Opaque(kind.decode() if isinstance(kind, bytes) else str(kind))
    if value.dtype.names:
        records = [{name: _plain(record[name]) for name in value.dtype.names} for record in value.ravel()]
        if len(records) == 1:
            return records[0]
        return {name: _cell([record[name] for record in records]) for name in value.dtype.names}
    return _cell([_plain(item) for item in value.ravel("F")]) if value.dtype == object else value


def _cell(items: list[Any]) -> Any:
    """A cell of single strings or numbers is a vector, and a cell that only wraps another is that one."""
    if items and all(isinstance(item, np.ndarray) and item.size == 1 for item in items):
        return np.array([item.item() for item in items])
    return items[0] if len(items) == 1 and isinstance(items[0], list | dict) else items


def _read_hdf5(path: Path) -> Variables:
    """MATLAB 7.3, which stores every array with its axes reversed."""
    try:
        import h5py
    except ImportError:
        raise FedCVError(f"Reading {path} needs h5py: pip install h5py, or save it in MATLAB with save -v7.") from None

    total = 0

    def read(node: Any) -> Any:
        nonlocal total
        if "MATLAB_object_decode" in node.attrs or node.attrs.get("MATLAB_class") in (b"categorical", b"string"):
            return Opaque(bytes(node.attrs.get("MATLAB_class", b"object")).decode())
        if isinstance(node, h5py.Group):
            if "MATLAB_sparse" not in node.attrs:
                return {name: read(child) for name, child in node.items() if not name.startswith("#")}
            shape = int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1
            if "data" not in node:
                return scipy.sparse.csc_matrix(shape)
            return scipy.sparse.csc_matrix((node["data"][()], node["ir"][()], node["jc"][()]), shape)
        require_size(path, total := total + node.size)
        if node.attrs.get("MATLAB_empty"):
            return np.zeros((0, 0))
        if h5py.check_ref_dtype(node.dtype):
            return _cell([read(node.file[reference]) for reference in node[()].ravel()])
        if node.attrs.get("MATLAB_class") == b"char":
            return np.array(["".join(map(chr, row)) for row in node[()].T])
        return np.asarray(node[()]).T

    with h5py.File(path, "r") as file:
        return read(file)
