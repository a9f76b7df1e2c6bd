import csv
import json
import os
import signal
import subprocess

import numpy as np
import pytest

import hpcvp
from hpcvp.network.inputs import Encoder
from hpcvp.parallel.team import wait_until
from hpcvp.recipe import load_recipe
from hpcvp.store.doublets import open_doublets
from hpcvp.store.model import SHIPPED
from tests.helpers import VELOCITY, command, doublet, run, table


def record(model):
    return json.loads((model / "hpcvp.json").read_text())


def recipe(folder, text):
    (folder / "recipe.toml").write_text(text)
    return "--recipe", folder / "recipe.toml"


def test_a_network_cannot_see_the_errors_inside_a_line():
    flux, error = (array[None].astype(np.float32) for array in doublet([(0, 13, 5)]))
    encode, leaky = Encoder(load_recipe(), VELOCITY), np.where(abs(VELOCITY) < 15, error * abs(flux) ** 0.5, error)
    assert all(np.array_equal(*pair) for pair in zip(encode(flux, error), encode(flux, leaky), strict=True))


@pytest.mark.parametrize(("name", "most"), [("default", 2e6), ("complexes", 3e6)])
def test_the_shipped_models_are_small(name, most):
    assert 1e5 < sum(path.stat().st_size for path in (SHIPPED / name).iterdir()) < most


def test_two_horovod_ranks_end_identical_and_as_good_as_one_that_was_killed_and_resumed(doublets, tmp_path):
    options = (
        "train",
        doublets,
        *recipe(tmp_path, "[training]\nepochs = 12\nbatch_size = 256\nvalidation = 0.2\n"),
        "--out",
    )
    done = run(*options, tmp_path / "two", ranks=2)
    assert all(line.startswith("hpcvp: ") for line in done.stderr.splitlines()) and done.stderr.count("epoch 3:") == 1
    with subprocess.Popen(command(*options, tmp_path / "one"), stderr=subprocess.DEVNULL) as job:
        assert wait_until(lambda: any(tmp_path.glob("one.partial/*/checkpoint.npz")), 120)
        os.kill(job.pid, signal.SIGKILL)
    assert not (tmp_path / "one").exists() and "resuming after epoch" in run(*options, tmp_path / "one").stderr
    one, two = record(tmp_path / "one"), record(tmp_path / "two")
    assert len(two["weights_by_rank"]) == 2 and len(set(two["weights_by_rank"])) == 1 and len(one["history"]) == 12
    assert two["history"][-1]["validation_loss"] == pytest.approx(one["history"][-1]["validation_loss"], abs=0.1)
    # The ONNX graph must do on all the doublets what Keras did on those held out.
    rows = table(hpcvp.predict(doublets, tmp_path / "cat.h5", model=tmp_path / "two", method="network"))
    rms = np.sqrt(np.mean((rows["b"] - open_doublets(doublets).columns(("truth/b",))[0]) ** 2))
    assert rms == pytest.approx(two["history"][-1]["rms"][2], rel=0.15) and rms < 0.5


def test_the_papers_network_is_table_1_and_stops_by_its_rule(tmp_path):
    data = hpcvp.generate(tmp_path / "set", count=200, recipe="paper")
    run(
        "train",
        data,
        *recipe(tmp_path, "base = 'paper'\n[training]\nleast_improvement = 100\n"),
        "--out",
        tmp_path / "model",
        ranks=2,
    )
    model = record(tmp_path / "model")
    assert (model["parameters"], len(model["history"])) == (4_509_323, 4)
    assert np.isfinite(table(hpcvp.predict(data, tmp_path / "cat.h5", model=tmp_path / "model"))["logn_err"]).all()


def test_tune_ranks_its_grid_and_a_rerun_skips_finished_trials(doublets, tmp_path):
    text = (
        "[network]\ndense = [16]\n[training]\nepochs = 2\nbatch_size = 256\n[tune]\n"
        "kernels = [4]\nfilters = [1, 8]\ndense = [2, 16, 24]\n"
    )
    options = ("tune", doublets, *recipe(tmp_path, text), "--out", tmp_path / "grid")
    with subprocess.Popen(command(*options), stderr=subprocess.DEVNULL) as job:
        assert wait_until(lambda: any(tmp_path.glob("grid.partial/*/*.json")), 120)
        os.kill(job.pid, signal.SIGKILL)
    assert "filters 1 " not in run(*options, ranks=2).stderr
    trials = list(csv.DictReader((tmp_path / "grid/trials.csv").read_text().splitlines()))
    scores = [float(trial["r2_logn"]) * float(trial["r2_b"]) for trial in trials]
    assert len(trials) == 4 and float(trials[0]["score"]) == pytest.approx(max(scores))
    assert load_recipe(tmp_path / "grid/best.toml").network.dense == (int(trials[0]["dense"]),)
