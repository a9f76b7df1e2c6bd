import numpy as np
import pytest

import hpcvp
from hpcvp.physics.atomic import atomic_table
from hpcvp.physics.forward import transmission
from hpcvp.physics.instrument import pixel_widths
from hpcvp.physics.scene import ALPHA, Stretch, build_scene, pack
from tests.helpers import LINES
from tests.reference import C, exact_flux


def worst_error(line, resolution, clouds, rng):
    position = line.position + np.cumsum(C / resolution / rng.uniform(1.5, 5) * rng.uniform(0.9, 1.1, 100))
    position -= position[50] - line.position
    scene = build_scene(
        [Stretch(position, pixel_widths(position), resolution, [line])], [line.ion], max_clouds=len(clouds)
    )
    flux = transmission(scene, pack(scene, [(v, b, 0, logn) for v, logn, b in clouds]))
    return abs(flux - exact_flux(position, pixel_widths(position), resolution, line.resolved(resolution), clouds)).max()


@pytest.mark.parametrize(
    "line", [LINES["MgII"][0], LINES["HI"][0], LINES["SiII"][1], LINES["MnII"][0]], ids=lambda line: line.name
)
def test_flux_is_within_1e4_of_wofz_at_the_corners_and_inside(line):
    rng = np.random.default_rng(1)
    cases = [(b, logn, power) for b in (0.5, 100) for logn in (10, 14, 17, 18) for power in (2000, 150000)]
    cases += [(0.5 * 200 ** rng.random(), rng.uniform(10, 18), 2000 * 75 ** rng.random()) for _ in range(40)]
    assert max(worst_error(line, power, [(rng.uniform(-3, 3), logn, b)], rng) for b, logn, power in cases) < 1e-4


def test_optical_depths_of_many_clouds_add():
    rng = np.random.default_rng(2)
    for _ in range(20):
        assert worst_error(LINES["MgII"][0], 60000, rng.uniform((-40, 11, 0.7), (40, 14.5, 15), (8, 3)), rng) < 1e-4


def test_a_thin_line_has_the_textbook_width_and_the_lsf_its_fwhm():
    wavelength = 2796.35379 * np.exp(np.arange(-200, 200, 0.25) / C)
    depth = 1 - hpcvp.model_flux(wavelength, "MgII", z=0, logn=10, b=1, resolution=20000)
    assert np.trapezoid(depth, wavelength) == pytest.approx(8.853e-21 * 1e10 * 0.6155 * 2796.35**2, rel=0.01)
    assert 0.25 * np.sum(depth > depth.max() / 2) == pytest.approx(C / 20000, abs=0.4)


@pytest.mark.parametrize(("line", "metres"), [(LINES["FeII"][0], -107.5), (LINES["MgII"][0], -17.8)])
def test_alpha_moves_lines_by_the_published_amounts(line, metres):
    velocity = np.arange(-40, 40, 0.5)
    scene = build_scene([Stretch(line.position + velocity, np.full(160, 0.5), 50000, [line])], [line.ion], max_clouds=1)
    theta = pack(scene, [0, 4, 0, 12.5])
    theta[ALPHA] = 5
    assert 1000 * np.average(velocity, weights=1 - transmission(scene, theta)) == pytest.approx(metres, abs=0.3)


def test_lines_split_where_their_structure_matters():
    assert [len(LINES["MgII"][0].resolved(power)) for power in (45000, 140000)] == [1, 4]
    for line in (LINES["MnII"][0], LINES["AlIII"][0]):
        assert len(parts := line.resolved(20000)) > 1
        assert sum(part.f for part in parts) == pytest.approx(line.f, rel=1e-3)


def test_a_users_table_adds_and_replaces_lines(tmp_path):
    (tmp_path / "own.csv").write_text(
        "My lines\n\nIon;Wavelength;F;Gamma;Mass\nNaI;5891,58;0,64;6,16e7;22,99\nmgii;2796,352;0,6295;2,6e8;\n"
    )
    ions = atomic_table(tmp_path / "own.csv").ions
    assert (ions["NaI"][0].f, [line.f for line in ions["MgII"][:2]]) == (0.64, [0.6295, 0.3058])


def test_a_line_without_gamma_is_refused_and_an_unknown_ion_gets_a_suggestion(tmp_path):
    (tmp_path / "own.csv").write_text("ion,wavelength,f,gamma,mass\nNaI,5891.58,0.64,,23\n")
    with pytest.raises(hpcvp.InputError, match="line 2.*gamma"):
        atomic_table(tmp_path / "own.csv")
    with pytest.raises(hpcvp.InputError, match="did you mean 'FeI"):
        atomic_table().name("FelI")
    assert {atomic_table().name(name) for name in ("mg ii", "Mg2", "MGII")} == {"MgII"}
