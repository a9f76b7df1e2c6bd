"""``mock``: recipe → whole sightlines, with their truth."""

from pathlib import Path
from typing import Any

import numpy as np

from hpcvp.errors import InputError
from hpcvp.parallel.progress import progress
from hpcvp.parallel.sharing import share_out
from hpcvp.parallel.team import Team
from hpcvp.physics.atomic import C_KMS, log_velocity
from hpcvp.physics.scene import COLUMN, B, V
from hpcvp.recipe import Recipe, check_draws, load_recipe, recipe_files
from hpcvp.simulate.sightlines import draw_sightline
from hpcvp.store import mocks
from hpcvp.store.delimited import write_csv
from hpcvp.store.output import Output
from hpcvp.store.stamp import make_stamp

_MOST_SIGHTLINES, _PIXEL_RANGE = 1_000_000, (100, 5_000_000)


def mock(
    out: str | Path,
    *,
    count: int,
    recipe: str | Path | Recipe = "default",
    seed: int = 0,
    overwrite: bool = False,
    comm: Any = None,
) -> Path:
    """Simulate ``count`` sightlines into the folder ``out``, as FITS files and a truth.csv, and return it.

    Collective over ``comm``.
    """
    team, plan = Team(comm), load_recipe(recipe)
    check_draws(count, seed, _MOST_SIGHTLINES)
    pixels = np.ptp(log_velocity(np.array(plan.mock.wavelength))) / plan.instrument.pixel_kms
    if not _PIXEL_RANGE[0] <= pixels <= _PIXEL_RANGE[1]:
        raise InputError(
            f"{recipe}: mock.wavelength makes {pixels:.0f} pixels; keep it to "
            f"between {_PIXEL_RANGE[0]} and {_PIXEL_RANGE[1]:,}"
        )
    stamp = make_stamp(mocks.KIND, plan.as_dict(), {"count": count, "seed": seed})
    with Output(team, Path(out), stamp, folder=True, overwrite=overwrite, inputs=recipe_files(recipe)) as output:
        if output.finished:
            return output.path
        truth: list[tuple] = []

        def simulate(number: int) -> list[tuple]:
            name, drawn = f"mock-{number:06d}", draw_sightline(plan, np.random.default_rng([seed, number]))
            columns = {
                "WAVE": drawn.wavelength,
                "FLUX": drawn.flux,
                "ERR": drawn.error,
                "TRUE_CONTINUUM": drawn.continuum,
            }
            mocks.write_sightline(output.result / f"{name}.fits", columns, plan.instrument.resolution, drawn.z_qso)
            return [
                (
                    name,
                    system,
                    ions[0],
                    ew_rest,
                    sigmas,
                    component,
                    ion,
                    float(np.expm1(cloud[V] / C_KMS)),
                    float(cloud[COLUMN + place]),
                    float(cloud[B]),
                )
                for system, (ions, clouds, ew_rest, sigmas) in enumerate(drawn.absorbers)
                for component, cloud in enumerate(clouds)
                for place, ion in enumerate(ions)
            ]

        def collect(rows: list[tuple]) -> None:
            truth.extend(rows)
            advance(1)

        with progress(team, "mock", count) as advance:
            share_out(team, range(count), simulate, collect)
        team.on_root(
            lambda: write_csv(
                output.result / mocks.TRUTH_FILE, mocks.TRUTH_COLUMNS, sorted(truth, key=lambda row: row[0])
            )
        )
        output.publish(
            {
                "summary": [
                    f"  {count:,} sightlines of {pixels:,.0f} pixels, with "
                    f"{len({row[:2] for row in truth}):,} absorbers"
                ]
            }
        )
    return output.path
