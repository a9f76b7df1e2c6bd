"""``tune``: a grid search over the network's shape, after Stemock et al.

Each convolution's kernel and filters are searched in turn, then each dense layer's width, and the best of
each round is carried into the next. Trials are ranked by R²(log N)·R²(b) on the held-out doublets.
"""

import functools
import itertools
import json
import logging
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hpcvp.errors import InputError
from hpcvp.parallel.sharing import share_out
from hpcvp.parallel.team import Team
from hpcvp.recipe import Network, Recipe, recipe_as_toml, recipe_files
from hpcvp.store.delimited import write_csv
from hpcvp.store.doublets import open_doublets
from hpcvp.store.output import Output, replacing
from hpcvp.store.stamp import make_stamp
from hpcvp.training.batches import training_recipe
from hpcvp.training.loop import fit_network
from hpcvp.training.runtime import start_tensorflow

log = logging.getLogger(__name__)
_COLUMNS = ("score", "r2_v", "r2_logn", "r2_b", "parameters", "epochs")


def tune(
    doublets: str | Path,
    out: str | Path,
    *,
    recipe: str | Path | Recipe | None = None,
    overwrite: bool = False,
    comm: Any = None,
) -> Path:
    """Search the recipe's grid, and write trials.csv and best.toml into the folder ``out``, which is returned.

    Each rank of ``comm`` trains one trial at a time, and a rerun skips the finished ones. Collective.
    """
    team = Team(comm)
    data = team.on_root(lambda: open_doublets(Path(doublets)))
    if data.is_complex:
        raise InputError(f"{doublets}: holds complexes, which R² cannot rank; tune on a set of single clouds")
    plan = team.on_root(lambda: training_recipe(data, recipe))
    stamp = team.on_root(lambda: make_stamp("grid search", plan.as_dict(), {}, data.files))
    with Output(
        team, Path(out), stamp, folder=True, overwrite=overwrite, inputs=[*data.files, *recipe_files(recipe)]
    ) as output:
        if output.finished:
            return output.path
        start_tensorflow(team)

        def record(network: Network) -> Path:
            return output.work / f"{_name(network).replace(' ', '_')}.json"

        def run(network: Network) -> Network:
            checkpoint = record(network).with_suffix(".npz")
            try:
                trainer, history = fit_network(data, replace(plan, network=network), Team(), checkpoint, verbose=False)
                r2 = history[-1]["r2"]
                values = [max(r2[1], 0) * max(r2[2], 0), *r2, trainer.model.count_params(), len(history)]
            except InputError:  # it diverged, which is a result too
                values = [-1, "", "", "", "", ""]
            with replacing(record(network)) as temporary:
                temporary.write_text(json.dumps(values))
            checkpoint.unlink(missing_ok=True)
            return network

        def values(network: Network) -> list:
            return json.loads(record(network).read_text())

        best, tried = plan.network, dict[Network, None]()
        for layer in range(len(best.kernels) + len(best.dense)):
            grid = list(_grid(best, plan, layer))
            todo = (network for network in grid if not record(network).exists())
            share_out(team, todo, run, lambda network: log.info("%s: %.4f", _name(network), values(network)[0]))
            best, tried = (
                team.on_root(functools.partial(max, grid, key=lambda network: values(network)[0])),
                tried | dict.fromkeys(grid),
            )

        def write() -> list[str]:
            ranked = sorted(tried, key=lambda network: -values(network)[0])
            rows = [
                [*(" ".join(map(str, sizes)) for sizes in (each.kernels, each.filters, each.dense)), *values(each)]
                for each in ranked
            ]
            write_csv(output.result / "trials.csv", ("kernels", "filters", "dense", *_COLUMNS), rows)
            (output.result / "best.toml").write_text(
                recipe_as_toml(asdict(replace(plan, network=ranked[0]))), encoding="utf-8"
            )
            return [
                f"  {len(ranked)} trials; the best, in best.toml, is {_name(ranked[0])}, "
                f"with R²(log N)·R²(b) = {values(ranked[0])[0]:.4f}"
            ]

        output.publish({"summary": team.on_root(write)})
    return output.path


def _name(network: Network) -> str:
    return " ".join(f"{name} {'-'.join(map(str, getattr(network, name)))}" for name in ("kernels", "filters", "dense"))


def _grid(network: Network, recipe: Recipe, layer: int) -> Iterator[Network]:
    """``network`` with each choice for one layer, counting the convolutions first."""

    def swapped(sizes: tuple[int, ...], place: int, size: int) -> tuple[int, ...]:
        return (*sizes[:place], size, *sizes[place + 1 :])

    if layer < len(network.kernels):
        for kernel, filters in itertools.product(
            dict.fromkeys(recipe.tune.kernels), dict.fromkeys(recipe.tune.filters)
        ):
            yield replace(
                network,
                kernels=swapped(network.kernels, layer, kernel),
                filters=swapped(network.filters, layer, filters),
            )
    else:
        for width in dict.fromkeys(recipe.tune.dense):
            yield replace(network, dense=swapped(network.dense, layer - len(network.kernels), width))
