"""Files of each released format version must always open. The fixtures are never remade."""

import json
import shutil

import h5py
import numpy as np
import pytest
from astropy.table import Table

import hpcvp
from tests.helpers import ROOT, table

OLD = ROOT / "tests/fixtures/format-1"


def test_a_version_1_set_and_model_still_give_the_version_1_catalogue(tmp_path):
    new = table(hpcvp.predict(OLD / "doublets", tmp_path / "cat.h5", model=OLD / "model", method="network"))
    assert new["logn"] == pytest.approx(table(OLD / "predict.h5")["logn"], abs=1e-3)


def test_version_1_catalogues_open_whole(tmp_path):
    for name in ("predict.h5", "fit.h5"):
        with h5py.File(OLD / name) as file:
            assert all(
                len(Table.read(file, path=each).colnames) == len(file[each].dtype) for each in file if "." not in each
            )
        assert "catalogue" in hpcvp.info(OLD / name) and hpcvp.export(OLD / name, tmp_path / f"{name}.fits").exists()
    assert list(hpcvp.plot(OLD / "fit.h5", tmp_path / "figures").glob("*.png"))
    metrics = json.loads(
        (hpcvp.evaluate(OLD / "predict.h5", OLD / "doublets", tmp_path / "report") / "metrics.json").read_text()
    )
    assert np.isfinite(metrics["logn"]["rms"])


def test_a_version_2_catalogue_opens_whole(tmp_path):
    path = OLD.with_name("format-2") / "fit.h5"
    assert len(Table.read(path, path="samples")) >= 100 and "1 absorber" in hpcvp.info(path)
    assert hpcvp.export(path, tmp_path / "cat.fits").exists() and list(
        hpcvp.plot(path, tmp_path / "figures").glob("*.png")
    )


@pytest.mark.parametrize("name", ["doublets/shard-0000000.h5", "fit.h5", "model"])
def test_a_newer_format_is_refused_by_name(tmp_path, name):
    path = shutil.copytree(OLD, tmp_path / "new") / name
    if path.is_dir():
        (path / "hpcvp.json").write_text(
            (path / "hpcvp.json").read_text().replace('"format_version": 1', '"format_version": 99')
        )
    else:
        with h5py.File(path, "r+") as file:
            file.attrs["format_version"] = 99
    with pytest.raises(hpcvp.InputError, match=f"{path.name}: has format version 99.*upgrade"):
        hpcvp.info(path)
