import os
import sys
from pathlib import Path

import pytest

import hpcvp

# The scripts of the environment under test come first, as they do for a user who has activated it.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ |= {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
}


@pytest.fixture(scope="session")
def spectra():
    """The folder of real spectra, which is not part of the project."""
    folder = Path(__file__).parents[2] / "shared" / "spectra"
    if not folder.is_dir():
        pytest.skip("the real spectra are not beside the checkout, in ../shared/spectra")
    return folder


@pytest.fixture(scope="session")
def doublets(tmp_path_factory):
    """About 10,000 doublets from the paper's prior and cuts."""
    return hpcvp.generate(tmp_path_factory.mktemp("sets") / "paper", count=12000, recipe="paper", seed=11)


@pytest.fixture(scope="session")
def mocks(tmp_path_factory):
    """Eight short sightlines."""
    folder = tmp_path_factory.mktemp("mocks")
    (folder / "recipe.toml").write_text("[mock]\nwavelength = [4200, 5400]\nz_qso = [2.0, 2.3]\n")
    return hpcvp.mock(folder / "survey", count=8, recipe=folder / "recipe.toml", seed=5)


@pytest.fixture(scope="session")
def survey(mocks):
    return hpcvp.fit(sorted(mocks.glob("*.fits")), mocks.parent / "survey.h5")
