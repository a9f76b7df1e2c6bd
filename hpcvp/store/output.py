"""Results appear whole or not at all.

A job works in ``OUT.partial/<fingerprint>/``, so a rerun finds its own finished pieces and no others, and
renames the result into place at the end.
"""

import contextlib
import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from hpcvp.errors import InputError
from hpcvp.parallel.team import Team, wait_until
from hpcvp.store.stamp import STAMP_FILE, read_stamp

# The ranks of a job that was just killed can take a moment to go.
_LOCK_WAIT_S = 3.0


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary name beside ``path``, which becomes ``path`` if all goes well."""
    temporary = path.with_name(f".{uuid.uuid4().hex[:12]}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    except OSError as error:
        error.filename = str(path) if error.filename in (None, str(temporary)) else error.filename
        raise
    finally:
        temporary.unlink(missing_ok=True)


def refuse_existing(path: Path, overwrite: bool) -> None:
    """Stop unless ``path`` is free, is an empty folder, or may be replaced."""
    if not overwrite and path.exists() and (path.is_file() or any(path.iterdir())):
        raise InputError(f"{path}: already exists; choose another name, or pass --overwrite")


class Output:
    """The place of one result. A context manager, and collective.

    ``finished`` says that the very same command has made it already. Otherwise the job fills ``result``, keeps
    anything else under ``work``, and calls ``publish``.
    """

    def __init__(
        self,
        team: Team,
        path: Path,
        stamp: Mapping[str, Any],
        *,
        folder: bool,
        overwrite: bool,
        inputs: Iterable[Path] = (),
    ) -> None:
        self._inputs = inputs
        self.path, self.stamp = path, dict(stamp)
        self._team, self._is_folder, self._overwrite = team, folder, overwrite
        self._target = path.resolve()
        self._partial = self._target.with_name(f"{self._target.name}.partial")
        self.work = self._partial / stamp["fingerprint"]
        self.result = self.work / "result"
        self._lock: IO[str] | None = None

    def __enter__(self) -> "Output":
        try:
            self.finished = self._team.on_root(self._claim)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock is not None:
            if not any(path.is_file() and path.name != "lock" for path in self._partial.rglob("*")):
                shutil.rmtree(self._partial, ignore_errors=True)
            self._lock.close()

    def publish(self, extra: Mapping[str, Any] | None = None) -> None:
        """Rename the result into place. ``extra`` joins a folder's stamp."""
        self._team.on_root(lambda: self._publish(extra or {}))

    def _claim(self) -> bool:
        self._partial.mkdir(parents=True, exist_ok=True)
        if not wait_until(self._try_lock, _LOCK_WAIT_S):
            raise InputError(f"{self.path}: another job is writing it; wait for that job, or choose another name")
        existing = read_stamp(self.path)
        if existing.get("fingerprint") == self.stamp["fingerprint"] and not self._overwrite:
            shutil.rmtree(self._partial, ignore_errors=True)
            return True
        if self.path.exists() and self.path.is_dir() != self._is_folder:
            raise InputError(f"{self.path}: is a {'file' if self._is_folder else 'folder'}; choose another name")
        if self.path.exists() and any(path.exists() and self.path.samefile(path) for path in self._inputs):
            raise InputError(f"{self.path}: is one of the inputs; choose another name for the result")
        refuse_existing(self.path, self._overwrite)
        if self.path.is_dir() and any(self.path.iterdir()) and existing.get("kind") != self.stamp["kind"]:
            raise InputError(f"{self.path}: is not a {self.stamp['kind']} of ours to replace; choose another name")
        (self.result if self._is_folder else self.work).mkdir(parents=True, exist_ok=True)
        for leftover in self.work.rglob(".*.tmp"):
            leftover.unlink(missing_ok=True)
        return False

    def _try_lock(self) -> bool:
        self._partial.mkdir(exist_ok=True)
        lock = (self._partial / "lock").open("a")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(lock.fileno()).st_nlink == 0:  # its holder finished, and removed it
                raise BlockingIOError
        except BlockingIOError:
            lock.close()
            return False
        except OSError:
            pass  # A file system without locks: every piece still has its own temporary name.
        self._lock = lock
        return True

    def _publish(self, extra: Mapping[str, Any]) -> None:
        if self._is_folder:
            names = sorted({path.name for path in self.result.iterdir()} | {STAMP_FILE})
            stamp = self.stamp | dict(extra) | {"files": names}
            (self.result / STAMP_FILE).write_text(json.dumps(stamp, indent=1), encoding="utf-8")
            if self._target.exists():
                ours = set(read_stamp(self._target).get("files", ())) | set(names)
                for theirs in [path for path in self._target.iterdir() if path.name not in ours]:
                    theirs.rename(self.result / theirs.name)
                self._target.rename(self.work / f"replaced-{uuid.uuid4().hex[:12]}")
        self.result.replace(self._target)
        shutil.rmtree(self._partial, ignore_errors=True)
