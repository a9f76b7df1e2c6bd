"""Real launchers, and the ways in which clusters fail."""

import ctypes.util
import fcntl
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import hpcvp
from tests.helpers import contents, refusal, run, write_set

OPEN_MPI = shutil.which("mpiexec.openmpi")
needs_open_mpi = pytest.mark.skipif(not OPEN_MPI, reason="Debian's openmpi-bin is not installed")


@pytest.fixture(scope="module")
def jobs(mocks, tmp_path_factory):
    """Commands that lack only their result's name, with what one process makes of each."""
    folder = tmp_path_factory.mktemp("alone")
    commands = {
        "generate": ("generate", "--count", 35000, "--seed", 3),
        "network": ("predict", folder / "generate", "--method", "network", "--out"),
        "posterior": ("predict", folder / "generate/shard-0000002.h5", "--out"),
        "fit": ("fit", *sorted(mocks.glob("*.fits")), "--out"),
    }
    for name, arguments in commands.items():
        run(*arguments, folder / name)
    return {name: (arguments, contents(folder / name)) for name, arguments in commands.items()}


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", ["generate", "network", "posterior", "fit"])
def test_results_do_not_depend_on_the_ranks_even_with_more_ranks_than_work(jobs, tmp_path, name, ranks):
    assert run(*jobs[name][0], tmp_path / "out", ranks=ranks).stdout.count(str(tmp_path)) == 1
    assert contents(tmp_path / "out") == jobs[name][1]


@needs_open_mpi
@pytest.mark.parametrize("name", ["generate", "network", "fit"])
def test_open_mpi_gives_the_same(jobs, tmp_path, name):
    environment = os.environ | {
        "MPI4PY_LIBMPI": ctypes.util.find_library("mpi") or "libmpi.so.40",
        "MPI4PY_MPIABI": "openmpi",
    }
    subprocess.run(
        [OPEN_MPI, "-n", "2", "hpcvp", *map(str, jobs[name][0]), tmp_path / "out"],
        env=environment,
        check=True,
        timeout=120,
    )
    assert contents(tmp_path / "out") == jobs[name][1]


def test_tasks_that_are_each_rank_0_of_1_are_refused_with_the_fix(tmp_path):
    line = refusal("generate", tmp_path / "set", env=os.environ | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"})
    assert "srun --mpi=pmi2" in line and not list(tmp_path.iterdir())


@pytest.mark.parametrize("rank", [0, 1])
def test_an_exception_on_one_rank_ends_the_job(tmp_path, rank):
    (tmp_path / "faulty.py").write_text(
        "from hpcvp.cli.main import main\nfrom hpcvp.parallel.team import "
        "launched_as\nfrom hpcvp.simulate import doublets\n"
        f"if launched_as()[0] == {rank}:\n    doublets.latin_hypercube = lambda *_: 1 / 0\n"
        "else:\n    import time\n    doublets.latin_hypercube = lambda *_: time.sleep(600)\nmain()\n"
    )
    done = subprocess.run(
        ["mpiexec", "-n", "2", sys.executable, tmp_path / "faulty.py", "generate", tmp_path / "set"],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode != 0 and done.stderr.count("ZeroDivisionError") == 1 and f"rank {rank}:" in done.stderr
    assert not (tmp_path / "set").exists()


def test_bad_input_is_told_once_by_many_ranks(tmp_path):
    assert "no such file" in refusal("predict", tmp_path / "absent.h5", "--out", tmp_path / "cat.h5", ranks=3)


def test_readers_do_not_need_a_lock(doublets, tmp_path):
    with next(doublets.glob("*.h5")).open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        run("predict", doublets, "--method", "network", "--out", tmp_path / "cat.h5")


def test_only_row_ranges_and_receipts_travel_and_each_rank_counts_its_own_cores(doublets, tmp_path):
    (tmp_path / "spy.py").write_text(
        "import os, pickle, sys, hpcvp\nfrom mpi4py import MPI\nfrom hpcvp.parallel.team import Team\nsizes = []\n"
        "MPI.pickle.__init__(lambda item, *_: (data := pickle.dumps(item), sizes.append(len(data)))[0], pickle.loads)\n"
        "hpcvp.predict(sys.argv[1], sys.argv[2], comm=MPI.COMM_WORLD)\n"
        "assert sizes and sorted(sizes)[-2] < 10_000 and max(sizes) < 1_000_000, sizes  # the largest is the model\n"
        "assert Team(MPI.COMM_WORLD).cores() == max(1, len(os.sched_getaffinity(0)) // 2)\n"
    )
    subprocess.run(
        ["mpiexec", "-bind-to", "none", "-n", "2", sys.executable, tmp_path / "spy.py", doublets, tmp_path / "cat.h5"],
        check=True,
        timeout=200,
    )


def test_ranks_with_a_cold_cache_compile_once(tmp_path):
    done = run(
        "generate",
        tmp_path / "set",
        "--count",
        40000,
        ranks=2,
        env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")},
    )
    assert done.stderr.count("compiling") == 1 and len(list((tmp_path / "cache").rglob("*.nbc"))) == 1


def test_an_empty_set_gives_an_empty_catalogue(tmp_path):
    path = write_set(tmp_path / "set.h5", *np.empty((2, 0, 2, 226)))
    assert "0 absorbers" in hpcvp.info(hpcvp.predict(path, tmp_path / "cat.h5"))
