"""Kills, full disks, rivals and reruns."""

import os
import resource
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest

import hpcvp
from hpcvp.parallel.team import wait_until
from tests.helpers import command, contents, refusal, run, table

#: scripts/test.sh kills each command this often. HPCVP_KILLS=20 is the long form.
KILLS = int(os.environ.get("HPCVP_KILLS", 4))


def saved(out):
    return sum(
        path.stat().st_size
        for pattern in ("*/*.pieces", "*/result/shard-*")
        for path in out.with_name("out.partial").glob(pattern)
    )


@pytest.fixture(scope="module")
def commands(mocks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for number in range(KILLS):
        for path in mocks.glob("*.fits"):
            (folder / f"{number}-{path.name}").symlink_to(path)
    return {
        "generate": ("generate", "--count", 70000 * KILLS),
        "predict": ("predict", hpcvp.generate(folder / "set", count=8000 * KILLS), "--out"),
        "fit": ("fit", *sorted(folder.glob("*.fits")), "--out"),
    }


@pytest.mark.parametrize("name", ["generate", "predict", "fit"])
def test_killed_jobs_resume_on_other_ranks_to_the_same_arrays(commands, tmp_path, name):
    rng, out, kills = np.random.default_rng(0), tmp_path / "out", 0
    run(*commands[name], tmp_path / "unbroken", ranks=2)
    while kills < KILLS and not out.exists():
        before = saved(out)
        with subprocess.Popen(
            command(*commands[name], out, ranks=1 + kills % 2), start_new_session=True, stderr=subprocess.DEVNULL
        ) as job:
            assert wait_until(lambda: saved(out) > before or job.poll() is not None, 120)  # noqa: B023
            time.sleep(rng.uniform(0, 0.2))
            subprocess.run(["pkill", "-KILL", "-f", f"hpcvp .*{out}$"], check=False)
        kills += 1
    assert kills == KILLS and not out.exists() and saved(out) > 0
    run(*commands[name], out)
    assert contents(out) == contents(tmp_path / "unbroken") and sorted(path.name for path in tmp_path.iterdir()) == [
        "out",
        "unbroken",
    ]
    for path in tmp_path.iterdir():
        shutil.rmtree(path, ignore_errors=True)


def test_a_rerun_repeats_no_finished_piece_and_other_options_share_none(doublets, tmp_path, monkeypatch):
    from hpcvp.stages.predict import _Measurer

    done, piece = [], _Measurer.piece

    def failing(self, rows):
        done.append(rows[0])
        return piece(self, rows) if len(done) != 3 else 1 / 0

    monkeypatch.setattr(_Measurer, "piece", failing)
    with pytest.raises(ZeroDivisionError):
        hpcvp.predict(doublets, tmp_path / "cat.h5")
    shutil.copytree(tmp_path / "cat.h5.partial", tmp_path / "other.h5.partial")
    hpcvp.predict(doublets, tmp_path / "cat.h5")
    assert done[:4] == [0, 2048, 4096, 4096]
    fresh = hpcvp.predict(doublets, tmp_path / "fresh.h5", method="fit")
    assert contents(hpcvp.predict(doublets, tmp_path / "other.h5", method="fit")) == contents(fresh)


@pytest.mark.parametrize("name", ["generate", "predict", "fit"])
def test_a_full_disk_is_one_line_and_spares_the_earlier_result(commands, tmp_path, name):
    def limited():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    out = tmp_path / "out"
    hpcvp.generate(out, count=100) if name == "generate" else out.write_bytes(b"an earlier result")
    before = contents(out) if name == "generate" else out.read_bytes()
    assert "free some space" in refusal(*commands[name], out, "--overwrite", preexec_fn=limited)
    assert (contents(out) if name == "generate" else out.read_bytes()) == before


def test_a_second_job_on_the_same_result_is_turned_away(commands, tmp_path):
    with subprocess.Popen(command(*commands["predict"], tmp_path / "out"), stderr=subprocess.DEVNULL) as first:
        assert wait_until(lambda: saved(tmp_path / "out"), 120)
        first.send_signal(signal.SIGSTOP)
        try:
            assert "another job is writing it" in refusal(*commands["predict"], tmp_path / "out")
        finally:
            first.send_signal(signal.SIGCONT)
    assert first.returncode == 0 and np.isfinite(table(tmp_path / "out")["logn"]).all()


def test_only_overwrite_replaces_a_result_and_never_anything_else(tmp_path):
    out = hpcvp.generate(tmp_path / "set", count=100)
    before = contents(out)
    (out / "notes.txt").write_text("mine")
    with pytest.raises(hpcvp.InputError, match="--overwrite"):
        hpcvp.generate(out, count=100, seed=1)
    assert (
        contents(hpcvp.generate(out, count=100))
        == before
        != contents(hpcvp.generate(out, count=100, seed=1, overwrite=True))
    )
    assert (out / "notes.txt").read_text() == "mine"
    with pytest.raises(hpcvp.InputError, match="not a doublet set of ours"):
        hpcvp.generate(tmp_path, count=100, overwrite=True)


def test_a_set_that_lacks_a_shard_does_not_pass_for_whole(tmp_path):
    (hpcvp.generate(tmp_path / "set", count=20000) / "shard-0000000.h5").unlink()
    with pytest.raises(hpcvp.InputError, match="1 of its 2 shards"):
        hpcvp.predict(tmp_path / "set", tmp_path / "cat.h5")
