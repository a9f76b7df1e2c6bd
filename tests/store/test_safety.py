"""Kills, full disks, rivals and reruns."""

import os
import resource
import shutil
import signal
import subprocess
import time

import h5py
import numpy as np
import pytest

import hpcvp
from hpcvp.parallel.team import wait_until
from tests.helpers import ROOT, command, contents, refusal, run, table
from tests.spectra.test_formats import pair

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
        "fit": ("fit", *sorted(folder.glob("*.fits")), "--method", "fit", "--out"),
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
    from hpcvp.analysis.doublets import DoubletMeasurer

    done, piece = [], DoubletMeasurer.piece

    def failing(self, rows):
        done.append(rows[0])
        return piece(self, rows) if len(done) != 3 else 1 / 0

    monkeypatch.setattr(DoubletMeasurer, "piece", failing)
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


def test_zeroed_blocks_in_the_journals_are_done_again(doublets, tmp_path):
    job = subprocess.Popen(command("predict", doublets, "--out", tmp_path / "out", ranks=2), start_new_session=True)
    assert wait_until(lambda: saved(tmp_path / "out") > 1_200_000, 120)
    subprocess.run(["pkill", "-KILL", "-f", f"hpcvp .*{tmp_path / 'out'}$"], check=False)
    assert job.wait() != 0
    unbroken, rng = contents(hpcvp.predict(doublets, tmp_path / "unbroken")), np.random.default_rng(0)
    for attempt in range(KILLS):
        for path in shutil.copytree(tmp_path / "out.partial", tmp_path / f"{attempt}.partial").glob("*/*.pieces"):
            with path.open("r+b") as file:
                for block in rng.integers(path.stat().st_size // 4096 + 1, size=rng.integers(1, 3)) * (attempt > 0):
                    file.seek(4096 * block)
                    file.write(bytes(4096))
        assert contents(hpcvp.predict(doublets, tmp_path / str(attempt))) == unbroken


def test_a_changed_error_image_or_changed_code_is_not_the_same_result(tmp_path, monkeypatch):
    path = pair(tmp_path)
    errors = (tmp_path / "q_e.fits").rename(tmp_path / "q_f.sig.fits")
    hpcvp.fit(path, tmp_path / "cat.h5", resolution=45000)
    hpcvp.fit(path, tmp_path / "cat.h5", resolution=45000)
    with monkeypatch.context() as patch, pytest.raises(hpcvp.InputError, match="already exists"):
        patch.setattr("hpcvp.store.stamp._code_digest", lambda: b"other")
        hpcvp.fit(path, tmp_path / "cat.h5", resolution=45000)
    before = errors.stat()
    errors.write_bytes(errors.read_bytes()[:-8] + b"changed!")
    os.utime(errors, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(hpcvp.InputError, match="already exists"):
        hpcvp.fit(path, tmp_path / "cat.h5", resolution=45000)
    with pytest.raises(hpcvp.InputError, match="one of the inputs"):
        hpcvp.fit(path, errors, resolution=45000, overwrite=True)


def test_nothing_that_is_read_is_written_over(survey, doublets, tmp_path):
    catalogue = shutil.copy(survey, tmp_path / "cat.fits")
    model = shutil.copytree(ROOT / "hpcvp/models/default", tmp_path / "model")
    for attempt in (
        lambda: hpcvp.export(catalogue, catalogue, overwrite=True),
        lambda: hpcvp.predict(doublets, model / "network.onnx", model=model, overwrite=True),
    ):
        with pytest.raises(hpcvp.InputError, match="one of the inputs"):
            attempt()


def test_what_others_keep_in_the_partial_folder_stays(tmp_path):
    theirs = [tmp_path / "set.partial" / name for name in ("lock", "notes.txt", "0123abcd/a.pieces")]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    for _ in range(2):
        hpcvp.generate(tmp_path / "set", count=100)
    assert [path.read_text() for path in theirs] == ["mine"] * 3


def test_files_are_synced_before_they_are_renamed(tmp_path, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda handle: synced.add(os.fstat(handle).st_ino))
    made = [
        *hpcvp.generate(tmp_path / "set", count=100).iterdir(),
        hpcvp.predict(tmp_path / "set", tmp_path / "cat.h5"),
    ]
    assert {path.stat().st_ino for path in made} <= synced


def test_a_result_with_parts_missing_is_blamed_and_made_again(tmp_path):
    before = contents(hpcvp.generate(tmp_path / "set", count=20000))
    (tmp_path / "set/shard-0000001.h5").unlink()
    assert contents(hpcvp.generate(tmp_path / "set", count=20000)) == before
    path = hpcvp.predict(tmp_path / "set", tmp_path / "cat.h5", method="network")
    before = contents(path)
    with h5py.File(path) as file:
        middle = file["components"].id.get_chunk_info(3).byte_offset + 5000
    with path.open("r+b") as file:
        file.seek(middle)
        file.write(bytes(4096))
    assert refusal("export", path, tmp_path / "cat.csv").startswith(f"hpcvp: {path}: is damaged")
    assert contents(hpcvp.predict(tmp_path / "set", path, method="network")) == before


def test_an_output_that_cannot_be_written_is_blamed_and_not_the_input(survey, tmp_path):
    (tmp_path / "file").touch()
    for words in (("export", survey), ("plot", survey, "--out")):
        assert refusal(*words, tmp_path / "file/out.csv").startswith(
            f"hpcvp: {tmp_path}/file/out.csv: cannot be written"
        )
