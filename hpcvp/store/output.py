"""Results appear whole or not at all.

A job works in ``OUT.partial/<fingerprint>/``, so a rerun finds its own finished pieces and no others, and
renames the result into place at the end. It deletes nothing but that folder.
"""

import contextlib
import fcntl
import json
import logging
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from hpcvp.errors import InputError
from hpcvp.parallel.team import Team, wait_until
from hpcvp.store.stamp import STAMP_FILE, is_whole, read_stamp

log = logging.getLogger(__name__)
# The ranks of a job that was just killed can take a moment to go.
_LOCK_WAIT_S = 3.0
_LOCK_FILE = ".hpcvp-lock"


def sync(path: Path) -> None:
    """Have a file's contents, or a folder's names, on the disk. A rename may otherwise outlive a crash without them."""
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    except OSError:
        if not path.is_dir():  # some file systems cannot sync a folder
            raise
    finally:
        os.close(handle)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary name beside ``path``, which becomes ``path`` if all goes well."""
    temporary = path.with_name(f".{uuid.uuid4().hex[:12]}.tmp")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
    except OSError as error:
        error.filename = str(path) if error.filename in (None, str(temporary)) else error.filename
        raise
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn a failure to make or write ``path`` into a line that names it."""
    try:
        yield
    except OSError as error:
        if error.errno is None:  # h5py's, about a file that is being read
            raise
        cause = f"{error.filename} is in the way" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"{path}: cannot be written ({cause}); choose another place, or free some space") from None


def refuse_existing(path: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Stop unless ``path`` is free, is an empty folder, or may be replaced. One of the ``inputs`` never may."""
    if not path.exists():
        return
    doomed = [path, *(path / name for name in (read_stamp(path).get("files", ()) if path.is_dir() else ()))]
    identities = set(map(_identity, doomed)) - {None}
    for source in inputs:
        if _identity(source) in identities:
            what = "is" if _identity(source) == _identity(path) else f"holds {source.name},"
            raise InputError(f"{path}: {what} one of the inputs; choose another name for the result")
    if not overwrite and (path.is_file() or any(path.iterdir())):
        raise InputError(f"{path}: already exists; choose another name, or pass --overwrite")


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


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
        self._replaced = self.work / "replaced"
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
            if not any(path.is_file() for path in self.work.rglob("*")):
                shutil.rmtree(self.work, ignore_errors=True)
            (self._partial / _LOCK_FILE).unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # it stays if it holds anything else
                self._partial.rmdir()
            self._lock.close()

    def publish(self, extra: Mapping[str, Any] | None = None) -> None:
        """Rename the result into place. ``extra`` joins a folder's stamp."""
        self._team.on_root(lambda: self._publish(extra or {}))

    def _claim(self) -> bool:
        with blaming(self.path):
            if not wait_until(self._try_lock, _LOCK_WAIT_S):
                raise InputError(f"{self.path}: another job is writing it; wait for that job, or choose another name")
        self._restore_others_files()
        existing = read_stamp(self.path)
        is_same = existing.get("fingerprint") == self.stamp["fingerprint"]
        if is_same and not self._overwrite and is_whole(self.path):
            shutil.rmtree(self.work, ignore_errors=True)
            return True
        if self.path.exists() and self.path.is_dir() != self._is_folder:
            raise InputError(f"{self.path}: is a {'file' if self._is_folder else 'folder'}; choose another name")
        refuse_existing(self.path, self._overwrite or is_same, self._inputs)
        if self.path.is_dir() and any(self.path.iterdir()) and existing.get("kind") != self.stamp["kind"]:
            raise InputError(f"{self.path}: is not a {self.stamp['kind']} of ours to replace; choose another name")
        if is_same and not self._overwrite:
            log.warning("%s: has parts missing or damaged, and is being made again", self.path)
        (self.result if self._is_folder else self.work).mkdir(parents=True, exist_ok=True)
        for leftover in self.work.rglob(".*.tmp"):
            leftover.unlink(missing_ok=True)
        return False

    def _try_lock(self) -> bool:
        self._partial.mkdir(parents=True, exist_ok=True)
        lock = (self._partial / _LOCK_FILE).open("a")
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
            sizes = {path.name: path.stat().st_size for path in self.result.iterdir() if path.name != STAMP_FILE}
            stamp = self.stamp | dict(extra) | {"files": sorted([*sizes, STAMP_FILE]), "sizes": sizes}
            (self.result / STAMP_FILE).write_text(json.dumps(stamp, indent=1), encoding="utf-8")
            for path in [*self.result.rglob("*"), self.result]:
                sync(path)
            for theirs in _others_files(self._target):
                if theirs.name in sizes:
                    raise InputError(f"{theirs}: is not ours, and is in the way; move it, and run the same command")
            if self._target.exists():
                self._target.rename(self._replaced)
        self.result.replace(self._target)
        sync(self._target.parent)
        self._restore_others_files()
        shutil.rmtree(self.work, ignore_errors=True)
        if any(any(path.glob("*.pieces")) or (path / "result").is_dir() for path in self._partial.iterdir()):
            log.warning(
                "%s: holds the unfinished work of another command; delete it if that is not wanted", self._partial
            )

    def _restore_others_files(self) -> None:
        """Put back what the user kept in the folder that we replaced, even if a kill came between."""
        if self._replaced.exists() and not self._target.exists():
            self._replaced.rename(self._target)
        for theirs in _others_files(self._replaced):
            theirs.rename(self._target / theirs.name)
        shutil.rmtree(self._replaced, ignore_errors=True)


def _others_files(folder: Path) -> list[Path]:
    ours = set(read_stamp(folder).get("files", ()))
    return [path for path in folder.iterdir() if path.name not in ours] if folder.is_dir() else []
