"""As a stranger gets it."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, contents, save, spectrum, table


def test_the_wheel_works_outside_the_checkout_without_mpi_or_tensorflow(doublets, tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "data", "build", "*.egg-info", "__pycache__")
    )
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-deps",
            "--no-build-isolation",
            "--target",
            tmp_path / "site",
            source,
        ],
        check=True,
    )
    for name in ("mpi4py", "tensorflow", "keras", "horovod"):
        (tmp_path / "site" / f"{name}.py").write_text("raise ImportError(name=__name__)")
    before, path = set((tmp_path / "site").rglob("*")), save(tmp_path / "q.txt", spectrum({"MgII": [(0, 12.5, 5)]}))
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "PYTHONDONTWRITEBYTECODE": "1"}
    environment["NUMBA_CACHE_DIR"] = str(tmp_path / "cache")

    def installed(*arguments):
        return subprocess.run(
            [sys.executable, *map(str, arguments)], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    assert installed("-c", "import hpcvp; print(hpcvp.__file__)").stdout.startswith(str(tmp_path / "site"))
    for name in ("cat.h5", "again.h5"):
        done = installed("-m", "hpcvp", "fit", path, "--z", 1, "--resolution", 45000, "--out", name)
        assert done.returncode == 0 and ("compiling" in done.stderr) == (name == "cat.h5")
    assert contents(tmp_path / "cat.h5") == contents(tmp_path / "again.h5")  # compiled just now, and from the cache
    assert table(tmp_path / "cat.h5")["logn"][0] == pytest.approx(12.5, abs=0.03)
    assert "training needs tensorflow" in installed("-m", "hpcvp", "train", doublets, "--out", "model").stderr
    assert set((tmp_path / "site").rglob("*")) == before  # so a read-only install would do


def test_setup_names_a_missing_compiler_at_once(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "setup.cfg", tmp_path)
    done = subprocess.run(
        [tmp_path / "scripts/setup.sh"], env=os.environ | {"CXX": "no-such-c++"}, capture_output=True, text=True
    )
    assert done.returncode == 1 and "no-such-c++ is missing" in done.stderr and not (tmp_path / ".venv").exists()


def test_setup_refuses_another_python_at_once(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "python").write_text("#!/bin/sh\necho 3.10\n")
    (tmp_path / "python").chmod(0o755)
    environment = os.environ | {"PYTHON": str(tmp_path / "python")}
    done = subprocess.run([tmp_path / "scripts/setup.sh"], env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "is not Python 3.11, 3.12 or 3.13" in done.stderr


def test_each_kind_of_processor_has_its_own_kernel_cache(tmp_path):
    code = "from hpcvp.physics.detection import _filter_spectrum as kernel; print(kernel.stats.cache_path)"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    folders = {
        subprocess.check_output([sys.executable, "-c", code], env=environment | more)
        for more in ({}, {"NUMBA_CPU_NAME": "generic"})
    }
    assert len(folders) == 2
