import h5py
import numpy as np
import pytest
from scipy import stats

import hpcvp
from hpcvp.recipe import load_recipe
from hpcvp.simulate.complexes import draw_clouds
from hpcvp.simulate.noise import unit_normals
from tests.helpers import ROOT, doublet


def test_deviates_are_independent_unit_gaussians():
    deviates = unit_normals(np.random.default_rng(0), (2, 200_000))
    assert stats.kstest(deviates.ravel(), "norm").pvalue > 0.01
    assert abs(np.corrcoef(deviates**2)[0, 1]) < 0.01


def test_the_papers_cuts_discard_a_sixth_of_a_latin_hypercube_and_keep_its_parameters(doublets):
    with h5py.File(next(doublets.glob("*.h5"))) as file:
        assert 0.14 < len(file["undetected/b"]) / 12000 < 0.17
        b = np.sort(np.concatenate([file["truth/b"], file["undetected/b"]]))
    assert (np.floor((b - 1) / 9 * 12000) == np.arange(12000)).all()


def test_doublets_scatter_about_the_exact_model_by_churchills_noise(doublets):
    pulls = []
    with h5py.File(next(doublets.glob("*.h5"))) as file:
        for row in range(40):
            clean, snr = (
                doublet([[file[f"truth/{name}"][row] for name in ("v", "logn", "b")]], snr=np.inf)[0],
                file["truth/snr"][row],
            )
            counts = snr**2 / 2 * (1 + np.sqrt(1 + 36 / snr**2))
            assert file["error"][row] == pytest.approx(np.sqrt(counts * clean + 9) / counts, rel=0.02)
            pulls.append((file["flux"][row] - clean) / file["error"][row])
    assert (np.mean(pulls), np.std(pulls)) == pytest.approx((0, 1), abs=0.02)


def test_complexes_have_the_statistics_of_real_absorbers():
    rng = np.random.default_rng(0)
    absorbers = [draw_clouds(["MgII", "FeII"], rng) for _ in range(3000)]
    counts, clouds = np.array([len(each) for each in absorbers]), np.concatenate(absorbers)
    assert counts.mean() == pytest.approx(0.43 * 2.7 + 0.57 * 10.3, abs=0.3)
    assert np.mean(counts == 1) == pytest.approx(56 / 422, abs=0.04)
    assert (np.median(clouds[:, 1]), np.median(clouds[:, 4] - clouds[:, 3])) == pytest.approx((5.7, -0.33), abs=0.1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[prior]\nlgn = [11, 14]", "unknown key 'prior.lgn'; did you mean 'logn'"),
        ("[prior]\nb = [10, 1]", "prior.b .* runs backwards"),
        ("[prior]\nb = [-1, 5]", "prior.b cannot be -1"),
        ("[prior]\nv = [-900, 900]", "prior.v reaches beyond the pixels"),
        ("[instrument]\npixels = 1e9", "instrument.pixels cannot be"),
        ("[instrument]\nresolution = nan", "instrument.resolution cannot be"),
        ("ion = 'MgIII'", "did you mean 'MgII'"),
        ("[network]\nkind = 'papre'", "did you mean 'paper'"),
        ("prior = 3", "prior must be a table"),
        ("[prior", "not UTF-8 TOML"),
    ],
)
def test_a_bad_recipe_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(hpcvp.InputError, match=f"bad.toml: .*{message}"):
        load_recipe(tmp_path / "bad.toml")


def test_the_example_recipes_load():
    assert {load_recipe(path).ion for path in (ROOT / "data/examples").glob("*.toml")} == {"MgII", "CIV"}
