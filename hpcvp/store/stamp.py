"""What every stored file says of itself, and opening HDF5 files."""

import contextlib
import functools
import hashlib
import json
import os
import re
import shlex
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpcvp.errors import InputError, one_line
from hpcvp.version import VERSION

FORMAT_VERSION = 2
#: The stamp of a result that is a folder.
STAMP_FILE = "hpcvp.json"
_LONGEST_COMMAND = 10_000


def make_stamp(
    kind: str, recipe: Mapping[str, Any] | None, options: Mapping[str, Any], inputs: Iterable[Path] = ()
) -> dict[str, Any]:
    """The attributes of a new result. Its ``fingerprint`` changes with anything that could change its values."""
    stamp = {
        "kind": kind,
        "format_version": FORMAT_VERSION,
        "hpcvp_version": VERSION,
        "recipe": json.dumps(recipe),
        "options": json.dumps(
            options, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value)
        ),
    }
    digest = hashlib.sha256(json.dumps(stamp).encode() + _code_digest())
    for path in inputs:
        digest.update(os.fsencode(os.path.abspath(path)))  # noqa: PTH100  (resolve() would cost a call per folder)
        with contextlib.suppress(OSError, ValueError):
            status = path.stat()  # a copy can keep the time of modification, but not the time of change
            digest.update(f" {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n".encode())
    command = shlex.join([Path(sys.argv[0]).name, *sys.argv[1:]])[:_LONGEST_COMMAND]
    return stamp | {"command": command.encode(errors="replace").decode(), "fingerprint": digest.hexdigest()[:24]}


@functools.cache
def _code_digest() -> bytes:
    """A hash of the package: its code, atomic table, recipes and networks."""
    digest = hashlib.sha256()
    for folder, folders, names in os.walk(Path(__file__).parents[1]):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith((".py", ".csv", ".toml", ".onnx"))):
            digest.update(Path(folder, name).read_bytes())
    return digest.digest()


def files_of(path: Path) -> list[Path]:
    """A file, or a folder and the files in it."""
    return [path, *sorted(path.iterdir())] if path.is_dir() else [path]


def attributes(file: h5py.File) -> dict[str, Any]:
    """A file's attributes as plain Python values."""
    values = {
        name: value.item() if np.size(value) == 1 and hasattr(value, "item") else value
        for name, value in file.attrs.items()
    }
    return {
        name: value.decode(errors="replace") if isinstance(value, bytes) else value for name, value in values.items()
    }


def check_version(stamp: Mapping[str, Any], path: Path) -> None:
    """Refuse a file whose format this release does not know."""
    version = stamp.get("format_version", FORMAT_VERSION)
    if not str(version).isdigit() or int(version) > FORMAT_VERSION:
        raise InputError(
            f"{path}: has format version {version}, but hpcvp {VERSION} reads up to {FORMAT_VERSION}; upgrade hpcvp"
        )


@contextlib.contextmanager
def read_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open for reading, without the locks that fail on Lustre and NFS."""
    if not path.is_file():
        raise InputError(f"{path}: {'is a folder, not a file' if path.is_dir() else 'no such file'}; check the path")
    try:
        with h5py.File(path, "r", locking=False) as file:
            check_version(attributes(file), path)
            yield file
    except (OSError, KeyError, RuntimeError, ValueError, TypeError) as error:
        # The caller may be writing another file meanwhile, and its failures are not this one's.
        if "h5py" not in Path(traceback.extract_tb(error.__traceback__)[-1].filename).parts:
            raise
        cause = "is truncated" if "truncated" in str(error) else f"is damaged, or not HDF5 ({one_line(error)[:90]})"
        raise InputError(f"{path}: {cause}; copy it or make it again") from None


@contextlib.contextmanager
def write_hdf5(path: Path, stamp: Mapping[str, Any]) -> Iterator[h5py.File]:
    """Create a stamped file. Whatever HDF5 makes of a failed write, it is raised as the system's own error."""
    try:
        with h5py.File(path, "w", locking=False, rdcc_nbytes=0) as file:
            file.attrs.update(stamp)
            yield file
            file.attrs["lengths"] = json.dumps({name: len(item) for name, item in file.items()})
    except (OSError, RuntimeError, ValueError) as error:
        code = re.search(r"errno = (\d+)", f"{error} {error.__context__}")
        if code is None:
            raise
        raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from None


def read_stamp(path: Path) -> dict[str, Any]:
    """The stamp of a result, or nothing if ``path`` is not one of ours."""
    if path.is_dir():
        try:
            stamp = json.loads((path / STAMP_FILE).read_text(encoding="utf-8"))
        except (OSError, ValueError):
            return {}
        if not isinstance(stamp, dict):
            return {}
        check_version(stamp, path)
        return stamp
    try:
        with h5py.File(path, "r", locking=False) as file:
            return attributes(file)
    except (OSError, KeyError, RuntimeError, ValueError, TypeError):
        return {}


def missing_parts(file: h5py.File) -> list[str]:
    """The datasets that are gone, or shorter than when the file was written."""
    lengths = json.loads(file.attrs.get("lengths", "{}"))
    return [name for name, length in lengths.items() if name not in file or len(file[name]) < length]


def is_whole(path: Path) -> bool:
    """Whether a result still has all that was written. A catalogue is read through, which tests its checksums."""
    if path.is_dir():
        sizes = read_stamp(path).get("sizes", {})
        return all((path / name).exists() and (path / name).stat().st_size == size for name, size in sizes.items())
    try:
        with read_hdf5(path) as file:
            for item in file.values():
                for chunk in item.iter_chunks() if getattr(item, "chunks", None) and len(item) else ():
                    item[chunk]
            return not missing_parts(file)
    except InputError:
        return False
