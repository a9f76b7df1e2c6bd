"""The ranks of a job. One process is a team of one, and needs no MPI."""

import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from hpcvp.errors import InputError, one_line

T = TypeVar("T")
# How long a failing rank waits to learn whether the others fail with it.
_FAILURE_WAIT_S = 2.0


class Team:
    """An mpi4py communicator, or None for one process. Every method is collective."""

    def __init__(self, comm: Any = None) -> None:
        self.comm = comm
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()
        self.is_root = self.rank == 0

    def on_root(self, task: Callable[[], T]) -> T:
        """Run ``task`` on rank 0, and give every rank its result or its complaint about the input."""
        if self.size == 1:
            return task()
        outcome: Any = None
        if self.is_root:
            try:
                outcome = task()
            except (InputError, OSError) as error:
                outcome = error
        request = self.comm.Ibarrier()
        wait_until(request.Test)
        outcome = self.comm.bcast(outcome)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def all_gather(self, value: T) -> list[T]:
        """Every rank's ``value``, in rank order."""
        return [value] if self.size == 1 else self.comm.allgather(value)

    def local_rank(self) -> int:
        """This rank's number among those on its node."""
        host = socket.gethostname()
        return self.all_gather(host)[: self.rank].count(host)

    def cores(self) -> int:
        """How many cores this rank has to itself."""
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
        host = socket.gethostname()
        sharers = sum(name == host and bool(allowed & theirs) for name, theirs in self.all_gather((host, allowed)))
        return max(1, len(allowed) // sharers)


def wait_until(ready: Callable[[], Any], seconds: float = float("inf")) -> bool:
    """Poll ``ready``, sleeping between tries: a blocking MPI call would spin on a core that others need."""
    deadline, pause = time.monotonic() + seconds, 2e-5
    while not ready():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(1.5 * pause, 2e-3)
    return True


def _is_interactive() -> bool:
    """Whether this process runs in the shell of ``srun --pty``, which is one task whatever was allocated.

    Tasks that such a shell starts with srun inherit its variables, but not its terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def launched_as() -> tuple[int, int]:
    """This process's rank and the number of tasks, as the launcher tells them."""
    names = [("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE")]
    if not _is_interactive():
        names.append(("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))
    rank, size = next((pair for pair in names if pair[1] in os.environ), ("", ""))
    return int(os.environ.get(rank, 0)), int(os.environ.get(size, 1))


class World:
    """All the tasks that the launcher started. ``comm`` is None where there is only one."""

    def __init__(self) -> None:
        self.comm: Any = None
        self._failures: Any = None
        self.rank, self._tasks = launched_as()

    def join(self) -> None:
        """Start MPI if there are other tasks, and check that it sees them."""
        if self._tasks == 1:
            return
        # Horovod's thread waits inside MPI on the core that is training, so it must give way and not spin.
        os.environ.setdefault("MPIR_CVAR_POLLS_BEFORE_YIELD", "1")
        os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise InputError(
                f"started as {self._tasks} tasks, but no MPI library loads ({one_line(error)[:60]}); "
                "load the site's MPI module, or pip install mpich"
            ) from None
        if MPI.COMM_WORLD.Get_size() != self._tasks:
            raise InputError(
                f"the launcher started {self._tasks} tasks, but {MPI.get_vendor()[0]} "
                f"sees {MPI.COMM_WORLD.Get_size()}, so "
                "all would write the same files; use 'srun --mpi=pmi2' (or pmix), or the mpirun of that MPI library"
            )
        self.comm, self._failures = MPI.COMM_WORLD, MPI.COMM_WORLD.Dup()

    def fail(self, message: str, status: int = 1) -> NoReturn:
        """End the whole job with ``status``, printing ``message`` once. Not collective."""
        if self._failures is None or wait_until(self._failures.Ibarrier().Test, _FAILURE_WAIT_S):
            if self.rank == 0:
                print(f"hpcvp: {message}", file=sys.stderr, flush=True)
            elif self._failures is None:
                time.sleep(_FAILURE_WAIT_S)  # some launchers kill rank 0 as soon as another task exits
            sys.exit(status)
        time.sleep(min(0.1 * self.rank, 1.0))  # of several that fail, the first to abort silences the rest
        print(f"hpcvp: rank {self.rank}: {message}", file=sys.stderr, flush=True)
        time.sleep(0.05)  # for the launcher to pass the line on
        self._failures.Abort(status)
        sys.exit(status)
