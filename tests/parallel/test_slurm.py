"""The job scripts, as shipped, on a real two-node Slurm."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from hpcvp.parallel.team import wait_until
from tests.helpers import ROOT, contents, table

SMALL = ("--gres=none", "--ntasks-per-node=1")


@pytest.fixture(scope="module")
def slurm():
    """Runs a Slurm command from the checkout."""
    if os.geteuid() != 0 or not all(
        shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin")
        for name in ("slurmctld", "slurmd", "sbatch", "munged")
    ):
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # short, since it holds sockets
        environment = os.environ | {"SLURM_CONF": f"{folder}/slurm.conf"}
        try:
            subprocess.run([ROOT / "scripts/slurm.sh", "start", folder], check=True)
            yield lambda *words, **more: subprocess.run(
                list(map(str, words)), cwd=ROOT, env=environment | more, capture_output=True, text=True, timeout=280
            )
        finally:
            subprocess.run([ROOT / "scripts/slurm.sh", "stop", folder], check=True)


def test_each_job_script_runs_on_two_nodes(slurm, mocks, survey, tmp_path):
    log, recipe = tmp_path / "job.log", tmp_path / "small.toml"
    recipe.write_text(
        "[network]\ndense = [8]\n[training]\nepochs = 1\n[tune]\nkernels = [4]\nfilters = [4]\ndense = [8, 12]\n"
    )
    jobs = [
        ("train", tmp_path / "training", tmp_path / "model"),
        ("tune", tmp_path / "training", tmp_path / "grid"),
        ("generate", tmp_path / "a set", "--count", 3000),
        ("predict", tmp_path / "a set", "--model", tmp_path / "model", "--out", tmp_path / "cat.h5"),
        ("fit", *sorted(mocks.glob("*.fits")), "--out", tmp_path / "survey.h5"),
    ]
    for name, *arguments in jobs:
        done = slurm(
            "sbatch",
            "--wait",
            *SMALL,
            f"--output={log}",
            f"jobs/{name}.slurm",
            *arguments,
            RECIPE=str(recipe),
            COUNT="3000",
        )
        assert done.returncode == 0, done.stderr + (log.read_text() if log.exists() else "")
    assert '",\n  "' in (tmp_path / "model/hpcvp.json").read_text().split("weights_by_rank")[1][:40]
    assert len(table(tmp_path / "cat.h5")) > 2500 and (tmp_path / "grid/best.toml").exists()
    assert contents(tmp_path / "survey.h5") == contents(survey)
    assert "\x1b" not in log.read_text() and "tensorflow" not in log.read_text().lower()


def test_plain_srun_is_refused_with_the_fix(slurm, tmp_path):
    done = slurm("srun", "--mpi=none", "--nodes=2", "hpcvp", "generate", tmp_path / "set")
    assert done.returncode != 0 and done.stderr.count("srun --mpi=pmi2") == 1 and not list(tmp_path.iterdir())


def test_the_time_limit_signal_requeues_a_job_which_then_resumes(slurm, doublets, tmp_path):
    log, many = tmp_path / "job.log", tmp_path / "many"
    many.mkdir()
    for number in range(4):
        Path(many, f"{number}.h5").symlink_to(next(doublets.glob("*.h5")))
    job = slurm(
        "sbatch", "--parsable", *SMALL, f"--output={log}", "jobs/predict.slurm", many, "--out", tmp_path / "cat.h5"
    ).stdout.strip()
    assert wait_until(lambda: any(tmp_path.glob("cat.h5.partial/*/*.pieces")), 120)
    slurm("scancel", "--batch", "--signal=USR1", job)
    assert wait_until((tmp_path / "cat.h5").exists, 200), log.read_text()
    assert "requeueing" in log.read_text() and len(table(tmp_path / "cat.h5")) > 40000


def test_a_killed_rank_ends_the_job_and_the_rerun_resumes(slurm, doublets, tmp_path):
    many, out = tmp_path / "many", tmp_path / "cat.h5"
    many.mkdir()
    for number in range(4):
        Path(many, f"{number}.h5").symlink_to(next(doublets.glob("*.h5")))
    words = (*SMALL, f"--output={tmp_path / 'log'}", "jobs/predict.slurm", many, "--out", out)
    job = slurm("sbatch", "--parsable", *words).stdout.strip()
    assert wait_until(lambda: len(list(tmp_path.glob("cat.h5.partial/*/*.pieces"))) == 2, 120)
    os.kill(int(slurm("pgrep", "--newest", "-f", f"python.*hpcvp predict {many}").stdout), signal.SIGKILL)
    assert wait_until(lambda: not slurm("squeue", "--noheader", "--jobs", job).stdout.strip(), 30) and not out.exists()
    (work,) = [path for path in (tmp_path / "cat.h5.partial").iterdir() if path.is_dir()]
    kept = sum(path.stat().st_size for path in work.glob("*.pieces"))
    assert kept > 0 and slurm("sbatch", "--wait", *words).returncode == 0
    assert len(table(out)) > 40000 and not work.exists()


def test_tasks_started_from_an_interactive_shell_are_ranks_and_the_shell_is_not(slurm):
    ask = f"{sys.executable} -c 'from hpcvp.parallel.team import launched_as; print(\"seen\", *launched_as())'"
    inner = f"{ask}; srun --overlap --mpi=none --nodes=2 --ntasks=2 {ask}"
    outer = shlex.join(["srun", "--mpi=none", "--nodes=2", "--ntasks=2", "--pty", "bash", "-c", inner])
    done = slurm("script", "--quiet", "--command", outer, "/dev/null")
    assert sorted(re.findall(r"seen (\d \d)", done.stdout)) == ["0 1", "0 2", "1 2"], done.stdout


def test_each_task_gets_the_cores_that_the_job_asked_for(slurm, tmp_path):
    script = tmp_path / "job.sh"
    script.write_text("#!/bin/bash\nsource jobs/common.sh\n$launcher bash -c 'scontrol show step $SLURM_JOB_ID.0'\n")
    done = slurm("sbatch", "--wait", "--ntasks=1", "--cpus-per-task=2", f"--output={tmp_path / 'log'}", script)
    assert done.returncode == 0 and "CPUs=2 " in (tmp_path / "log").read_text()
