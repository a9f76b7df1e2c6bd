"""From rows of a doublet set to rows of a catalogue."""

import functools

import numpy as np

from hpcvp import flags
from hpcvp.fitting.single import ESTIMATED, SingleCloudFitter, blank_results
from hpcvp.network.inference import Predictor
from hpcvp.physics.atomic import Transition, atomic_table, shifted_redshift
from hpcvp.physics.instrument import RESOLUTION_RANGE
from hpcvp.store.doublets import DoubletSet, Rows
from hpcvp.store.journal import Tables
from hpcvp.store.model import Model
from hpcvp.store.tables import predict_tables

# Pixels of one member in a block, which stays in the processor's cache.
_BLOCK_PIXELS = 512 * 226
# A network holds for a resolution within this share of its own, and for S/N this factor beyond its prior.
_SAME_RESOLUTION, _SNR_MARGIN = 0.02, 1.15


class DoubletMeasurer:
    """Joins the network to the fitter, for one set."""

    def __init__(self, data: DoubletSet, doublet: tuple[Transition, Transition], model: Model, method: str) -> None:
        self._data, self._ion, self._method, self._recipe = data, doublet[0].ion, method, model.recipe
        self._network = Predictor(model.graph, model.recipe, model.velocity, model.path)
        self._same_ion = self._ion == model.recipe.ion
        # The network sees optical depth, so another ion's column differs by the ratio of their f·λ.
        self._column_shift = np.log10(atomic_table().doublet(model.recipe.ion)[0].strength / doublet[0].strength)
        box = np.array([getattr(model.recipe.prior, label) for label in ESTIMATED])
        has_box = self._same_ion and bool((box[:, 0] < box[:, 1]).all())
        self._fitter = functools.lru_cache(8)(
            lambda resolution: SingleCloudFitter(doublet, data.velocity, resolution, method, box if has_box else None)
        )

    def piece(self, rows: tuple[int, int]) -> Tables:
        ids, z = self._data.columns(("id", "z"), *rows)
        tables, done = {name: np.empty(len(ids), dtype) for name, dtype in predict_tables(ids.dtype).items()}, 0
        for block in self._data.blocks(*rows, _BLOCK_PIXELS // len(self._data.velocity)):
            part, done = slice(done, done + len(block.flux)), done + len(block.flux)
            self._fill(tables["systems"][part], tables["components"][part], ids[part], z[part], *self._block(block))
        tables["components"]["system"] = np.arange(len(ids))
        return tables

    def _block(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        proposal = self._network(self._data.velocity, rows.flux, rows.error)[:, [0, 2, 1]]
        proposal[:, 2] += self._column_shift
        estimate, scores = blank_results(len(proposal))
        usable = (rows.resolution >= RESOLUTION_RANGE[0]) & (rows.resolution <= RESOLUTION_RANGE[1])
        for resolution in np.unique(rows.resolution[usable]):
            same = rows.resolution == resolution
            at = slice(None) if same.all() else same
            estimate[at], scores[at] = self._fitter(float(resolution))(rows.flux[at], rows.error[at], proposal[at])
        if self._method == "network":
            low, high = self._recipe.prior.snr
            known = abs(rows.resolution / self._recipe.instrument.resolution - 1) <= _SAME_RESOLUTION
            known &= (scores["snr"] > low / _SNR_MARGIN) & (scores["snr"] < high * _SNR_MARGIN)
            known &= self._same_ion and self._network.shares_grid(self._data.velocity)
            scores["flags"][~known & (scores["dof"] > 0)] |= flags.OUTSIDE_MODEL
        return estimate, scores

    def _fill(
        self,
        systems: np.ndarray,
        components: np.ndarray,
        ids: np.ndarray,
        z: np.ndarray,
        estimate: np.ndarray,
        scores: np.ndarray,
    ) -> None:
        for row, label in enumerate(ESTIMATED):
            for column, suffix in enumerate(("", "_err", "_lo", "_hi")):
                components[label + suffix] = estimate[:, row, column]
        components["component"], components["z"] = 0, shifted_redshift(z, components["v"])
        components["ion"], components["flags"] = self._ion.encode(), scores["flags"]
        for name in scores.dtype.names or ():
            systems[name] = scores[name]
        measured = np.isfinite(components["v"])
        systems["id"], systems["sightline"], systems["ion"], systems["z"] = ids, ids, self._ion.encode(), z
        systems["n_components"], systems["logn_total_err"] = measured, components["logn_err"]
        systems["logn_total"] = np.where(measured, components["logn"], np.nan)
        systems["logn_total_lo"], systems["logn_total_hi"] = components["logn_lo"], components["logn_hi"]
