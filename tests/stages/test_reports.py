import json
import shutil

import numpy as np
import pytest
from astropy.table import Table
from matplotlib.image import imread

import hpcvp
from hpcvp.store.doublets import open_doublets
from tests.helpers import run, save, spectrum, table


def test_evaluate_gives_the_textbook_metrics_and_a_page_that_stands_alone(doublets, tmp_path):
    path = hpcvp.predict(doublets, tmp_path / "cat.h5", method="fit")
    run("evaluate", path, "--against", doublets, "--out", tmp_path / "report")
    metrics, (truth,) = (
        json.loads((tmp_path / "report/metrics.json").read_text()),
        open_doublets(doublets).columns(("truth/b",)),
    )
    miss = table(path)["b"] - truth
    assert [metrics["b"][name] for name in ("r2", "rms", "bias")] == pytest.approx(
        [1 - np.mean(miss**2) / truth.var(), np.sqrt(np.mean(miss**2)), miss.mean()]
    )
    assert metrics["chi2_per_pixel"]["reference"]["mean"] == pytest.approx(1, abs=0.01)
    html = (tmp_path / "report/report.html").read_text()
    assert html.count('src="data:image/png') == html.count("src=") == 4
    with pytest.raises(hpcvp.InputError, match="was not predicted from"):
        hpcvp.evaluate(path, hpcvp.generate(tmp_path / "other", count=100), tmp_path / "wrong")
    assert len(list(hpcvp.plot(path, tmp_path / "figures", limit=2).glob("*.png"))) == 2


def test_plot_needs_only_the_catalogue_and_keeps_names_as_text(tmp_path):
    path = save(tmp_path / "<img src=x onerror=alert(1)>$x^$.txt", spectrum({"MgII": [(0, 12.9, 5), (20, 12.3, 5)]}))
    catalogue = hpcvp.fit(path, tmp_path / "cat.h5", z=[1.0, 1.005, 3.0], resolution=45000)
    path.unlink()
    run("plot", catalogue, "--out", tmp_path / "figures", ranks=2)
    html = (tmp_path / "figures/index.html").read_text()
    assert "<img src=x" not in html and "&lt;img src=x" in html
    assert html.index("system-000001") < html.index("system-000000") < html.index("system-000002")  # the doubtful first
    picture = imread(tmp_path / "figures/system-000000.png")
    assert np.sum(abs(picture[..., :3] - (0.835, 0.369, 0)).max(axis=2) < 0.05) > 500  # the model's colour


@pytest.mark.parametrize("name", ["out.csv", "out.ecsv", "out.fits"])
@pytest.mark.filterwarnings("ignore::astropy.units.UnitsWarning")
def test_exports_open_in_astropy_with_the_same_numbers(survey, tmp_path, name):
    path = hpcvp.export(survey, tmp_path / name)
    read = Table.read(path, **({"hdu": "COMPONENTS"} if name.endswith("fits") else {}))
    assert np.array_equal(np.ma.filled(read["logn"], np.nan), table(survey)["logn"], equal_nan=True)
    assert str(read["b"].unit) == ("None" if name == "out.csv" else "km / s")
    with pytest.raises(hpcvp.InputError, match="already exists"):
        hpcvp.export(survey, path)


def test_info_describes_each_kind_of_file(doublets, mocks, survey, tmp_path):
    paths = {
        doublets: "not detected",
        mocks: "8 sightlines",
        survey: "MgII",
        next(mocks.glob("*.fits")): "R = 45000 (stated)",
    }
    paths[shutil.copytree(hpcvp.store.model.SHIPPED / "default", tmp_path / "model")] = "compact model"
    assert all(words in hpcvp.info(path) for path, words in paths.items())
