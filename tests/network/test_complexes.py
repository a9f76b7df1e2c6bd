"""The network that proposes whole complexes."""

import json

import numpy as np
import pytest

import hpcvp
from hpcvp.network import clouds
from hpcvp.network.inference import CloudFinder
from hpcvp.store.doublets import open_doublets
from hpcvp.store.model import open_model
from tests.helpers import LINES, contents, refusal, run, spectrum
from tests.reference import C

GRID = np.arange(-127.0, 128, 2)


def test_maps_decode_to_the_clouds_that_made_them():
    rng = np.random.default_rng(3)
    for _ in range(50):
        v, b = np.arange(-100, 100, 25) + rng.uniform(0, 10, 8), rng.uniform(2, 6, 8)
        true = np.column_stack([rng.integers(5, size=8) * (np.arange(8) > 3), v, b, *rng.normal(size=(2, 8))])
        true = np.vstack([true, [0, v[0], 20, 1, -1]])  # a broad cloud under a narrow one
        grid = GRID[:: rng.choice([-1, 1])]
        found, chances = clouds.decode(clouds.targets(true[None], grid)[0], grid, 0.1)
        assert found[np.argsort(found[:, 2])] == pytest.approx(true[np.argsort(true[:, 2])], abs=1e-3)
        assert chances == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    ("ion", "resolution", "logn"), [("MgII", 21000, 12.5), ("CaII", 140000, 12.3), ("SiIV", 45000, 12.9)]
)
def test_one_network_starts_any_doublet_at_the_answer(ion, resolution, logn):
    true = [(-150, logn, 8), (0, logn + 0.3, 6), (22, logn, 7), (130, logn - 0.2, 12)]
    blue = 2 * LINES[ion][0].wavelength
    arrays = spectrum({ion: true}, span=(0.99 * blue, 1.02 * blue), resolution=resolution, pixel=C / resolution / 3)
    tables = hpcvp.fit_spectrum(hpcvp.Spectrum.from_arrays(*arrays, resolution), z=1.0, ion=ion, companions=False)
    assert tables["generations"]["move"].tolist() == ["network", "final"]
    assert C * np.log((1 + tables["components"]["z"]) / 2) == pytest.approx([cloud[0] for cloud in true], abs=1)


def test_data_outside_its_range_start_from_the_residuals():
    arrays = spectrum({"MgII": [(0, 12.8, 15)]}, span=(5450, 5750), resolution=9000, pixel=10)
    tables = hpcvp.fit_spectrum(hpcvp.Spectrum.from_arrays(*arrays, 9000), z=1.0)
    assert tables["generations"]["move"][0] == "peaks"
    assert tables["components"]["logn"][0] == pytest.approx(12.8, abs=0.05)


def test_complexes_go_through_generate_and_train_on_two_ranks(doublets, tmp_path):
    recipe, data, model = tmp_path / "small.toml", tmp_path / "set", tmp_path / "model"
    recipe.write_text(
        "base = 'complexes'\n[network]\nkernels = [3, 3]\nfilters = [24, 24]\ndense = [24]\n"
        "[training]\nepochs = 8\nbatch_size = 32\nvalidation = 0.1\nlearning_rate = 0.02\n"
    )
    run("generate", data, "--recipe", recipe, "--count", 600, ranks=2)
    assert contents(hpcvp.generate(tmp_path / "alone", recipe=recipe, count=600)) == contents(data)
    assert "complexes of MgII and CIV" in run("train", data, "--out", model, ranks=2).stdout
    history = json.loads((model / "hpcvp.json").read_text())["history"]
    assert history[-1]["validation_loss"] < 0.9 * history[0]["validation_loss"]

    # The ONNX graph takes another length than it was trained on, and expects about as many clouds as there are.
    found, names = open_model(model), ("flux", "complex/flux", "error", "complex/error", "complex/ratio")
    *pixels, ratio, kept, power = open_doublets(data).columns((*names, "complex/clouds", "resolution"))
    lines = clouds.Lines(np.hstack(pixels[:2]), np.hstack(pixels[2:]), ratio, C / 2.3548 / power)
    expected = CloudFinder(found.graph, found.recipe, model)(lines)[..., 0].sum(axis=(1, 2))
    assert np.corrcoef(expected, np.isfinite(kept[..., 0]).sum(axis=1))[0, 1] > 0.8

    assert "model of single clouds" in refusal("predict", doublets, "--model", model, "--out", data / "x")
    assert "holds complexes" in refusal("predict", data, "--out", tmp_path / "other")
    assert "holds complexes" in refusal("train", data, "--recipe", "default", "--out", tmp_path / "other")
    assert "holds single clouds" in refusal("train", doublets, "--recipe", recipe, "--out", tmp_path / "other")
