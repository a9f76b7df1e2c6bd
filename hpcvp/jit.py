"""How kernels are compiled and cached.

Numba's own cache notices a change to a kernel's file but not to the kernels that it calls, and needs a
writable install. Ours lives in the user's cache folder, under a hash of every source that a kernel can call.
"""

import contextlib
import fcntl
import functools
import hashlib
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

log = logging.getLogger(__name__)
_PACKAGE = Path(__file__).parent
# No "nnan": missing data are NaN, and the tests for it must survive.
_OPTIONS = {"fastmath": {"contract", "reassoc", "nsz", "arcp"}, "error_model": "numpy", "no_cfunc_wrapper": True}


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call. It may not allocate, and so counts no references."""
    return numba.njit(function, _nrt=False, no_cpython_wrapper=True, **_OPTIONS)


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a small helper that belongs inside its caller's loop."""
    return numba.njit(function, _nrt=False, no_cpython_wrapper=True, forceinline=True, **_OPTIONS)


class _SealedLibrary(JITCodeLibrary):
    """A kernel that calls its own copies of its helpers.

    Numba would let it call copies that were loaded earlier. Those round differently, so the process that compiles
    would disagree in the last digits with one that reads the cache.
    """

    def _optimize_final_module(self) -> None:
        super()._optimize_final_module()
        for function in self._final_module.functions:
            if function.linkage.name == "linkonce_odr":
                function.linkage = "internal"


class _SealingCompiler(Compiler):
    def define_pipelines(self) -> Any:
        self.state.library = _SealedLibrary(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        self.state.library.enable_object_caching()
        return super().define_pipelines()


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls: cached on disk, and compiled by one process while others wait."""
    source = Path(function.__code__.co_filename)
    folder = _cache_root() / _processor() / f"{source.parent.name}-{_source_hash(source.parent)}"
    users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        dispatcher = numba.njit(
            function, cache=True, nogil=True, _nrt=False, pipeline_class=_SealingCompiler, **_OPTIONS
        )
    finally:
        numba.config.CACHE_DIR = users_folder
    if not hasattr(dispatcher, "compile"):  # NUMBA_DISABLE_JIT
        return dispatcher
    load_or_compile = dispatcher.compile

    def compile_once(signature: Any) -> Any:
        def cached() -> bool:
            return any(Path(dispatcher.stats.cache_path).glob(f"{source.stem}.{function.__name__}-*.nbc"))

        if cached():
            return load_or_compile(signature)
        with _turn_to_compile():
            if not cached():
                _explain_wait()
            return load_or_compile(signature)

    dispatcher.compile = compile_once
    return dispatcher


@functools.cache
def _cache_root() -> Path:
    chosen = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    root = Path(chosen) / "hpcvp"
    with contextlib.suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
    if os.access(root, os.W_OK):
        return root
    # Numba's cache holds pickles, so a folder with a guessable name in a shared place must be ours alone.
    root = Path(tempfile.gettempdir()) / f"hpcvp-{os.getuid()}"
    root.mkdir(mode=0o700, exist_ok=True)
    return root if root.lstat().st_uid == os.getuid() else Path(tempfile.mkdtemp(prefix="hpcvp-"))


@functools.cache
def _processor() -> str:
    """The kind of processor that kernels are compiled for. Nodes of two kinds must not share one cache."""
    name = numba.config.CPU_NAME or binding.get_host_cpu_name()
    features = numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
    return f"{name}-{hashlib.sha256(features.encode()).hexdigest()[:8]}"


@functools.cache
def _source_hash(package: Path) -> str:
    """A hash of the compiled sources of ``package``, of those around it, of physics, and of what they rest on."""
    digest = hashlib.sha256(f"{numba.__version__}{_PACKAGE}".encode())
    shared = [_PACKAGE / "jit.py", _PACKAGE / "flags.py", _PACKAGE / "physics" / "atomic.py"]
    folders = {package, _PACKAGE / "physics", *(folder for folder in package.parents if _PACKAGE in folder.parents)}
    for path in sorted({*shared, *(path for folder in folders for path in folder.glob("*.py"))}):
        text = path.read_bytes()
        if path in shared or b"hpcvp.jit" in text or b"# Compiled into kernels" in text:
            digest.update(text)
    return digest.hexdigest()[:16]


@functools.cache
def _explain_wait() -> None:
    log.info("compiling kernels for this machine; this happens once and takes up to a minute")


@contextlib.contextmanager
def _turn_to_compile() -> Iterator[None]:
    with (_cache_root() / "compile.lock").open("a") as lock:
        with contextlib.suppress(OSError):  # without locks each process compiles for itself, which is only slower
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
