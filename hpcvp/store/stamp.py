"""What every stored file says of itself, and opening HDF5 files."""

import contextlib
import hashlib
import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpcvp.errors import InputError, one_line
from hpcvp.version import VERSION

FORMAT_VERSION = 1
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
    digest = hashlib.sha256(json.dumps(stamp).encode())
    for path in inputs:
        digest.update(os.fsencode(os.path.abspath(path)))  # noqa: PTH100  (resolve() would cost a call per folder)
        with contextlib.suppress(OSError):
            status = path.stat()
            digest.update(f" {status.st_size} {status.st_mtime_ns}\n".encode())
    command = shlex.join([Path(sys.argv[0]).name, *sys.argv[1:]])[:_LONGEST_COMMAND]
    return stamp | {"command": command.encode(errors="replace").decode(), "fingerprint": digest.hexdigest()[:24]}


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
    except OSError as error:
        cause = "is truncated" if "truncated" in str(error) else f"is not a readable HDF5 file ({one_line(error)[:90]})"
        raise InputError(f"{path}: {cause}; copy it or make it again") from None


@contextlib.contextmanager
def write_hdf5(path: Path, stamp: Mapping[str, Any]) -> Iterator[h5py.File]:
    """Create a stamped file. Whatever HDF5 makes of a failed write, it is raised as the system's own error."""
    try:
        with h5py.File(path, "w", locking=False, rdcc_nbytes=0) as file:
            file.attrs.update(stamp)
            yield file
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
    except OSError:
        return {}
