"""``generate``: recipe → doublet set."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from hpcvp.parallel.progress import progress
from hpcvp.parallel.sharing import share_out
from hpcvp.parallel.team import Team
from hpcvp.recipe import Recipe, check_draws, load_recipe, recipe_files
from hpcvp.simulate.doublets import DoubletSimulator
from hpcvp.store import doublets
from hpcvp.store.output import Output
from hpcvp.store.stamp import make_stamp

# About 60 MB: few files for a large set, and little memory for a rank.
_SHARD_PIXELS = 16384 * 226
# Each complex is fitted, so this many are the few seconds that a killed rank may lose.
_SHARD_COMPLEXES = 512
#: Given a count and a generator, the datasets of one shard, with ids from 0.
Draw = Callable[[int, np.random.Generator], dict[str, np.ndarray]]


def generate(
    out: str | Path,
    *,
    count: int | None = None,
    recipe: str | Path | Recipe = "default",
    seed: int = 0,
    overwrite: bool = False,
    comm: Any = None,
) -> Path:
    """Simulate ``count`` draws (by default the recipe's) into the folder ``out``, and return it.

    Each shard is its own Latin hypercube, seeded by ``seed`` and its number. Collective over ``comm``, an
    mpi4py communicator.
    """
    team, plan = Team(comm), load_recipe(recipe)
    total = plan.count if count is None else count
    check_draws(total, seed)
    is_complex = plan.network.kind == "complex"
    size = min(total, _SHARD_COMPLEXES if is_complex else _SHARD_PIXELS // plan.instrument.pixels)
    shards = -(-total // size)
    stamp = make_stamp(doublets.KIND, plan.as_dict(), {"count": total, "seed": seed})
    stamp |= {"ion": plan.ion, "resolution": plan.instrument.resolution, "shards": shards}

    with Output(team, Path(out), stamp, folder=True, overwrite=overwrite, inputs=recipe_files(recipe)) as output:
        if output.finished:
            return output.path
        draw = _complexes(plan) if is_complex else _single_clouds(plan, size)

        def simulate(number: int) -> int:
            items = draw(min(size, total - number * size), np.random.default_rng([seed, number]))
            items |= {"id": number * size + items["id"], "velocity": plan.instrument.velocity}
            doublets.write_doublets(output.result / doublets.shard_name(number), stamp, items)
            return 1

        done = {path.name for path in output.result.iterdir()} if team.is_root else set()
        missing = (number for number in range(shards) if doublets.shard_name(number) not in done)
        with progress(team, "generate (shards)", shards, len(done)) as advance:
            share_out(team, missing, simulate, advance)
        output.publish()
    return output.path


def _single_clouds(recipe: Recipe, most: int) -> Draw:
    simulator = DoubletSimulator(recipe, most)

    def draw(count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        flux, error, truth, detected = simulator.draw(count, rng)
        items = {"flux": flux, "error": error, "id": np.flatnonzero(detected)}
        for name, values in truth.items():
            items[f"truth/{name}"], items[f"undetected/{name}"] = values[detected], values[~detected]
        return items

    return draw


def _complexes(recipe: Recipe) -> Draw:
    from hpcvp.training.labels import draw_labelled  # it brings in the fitter, which single clouds do not need

    return lambda count, rng: draw_labelled(recipe, count, rng) | {"id": np.arange(count)}
