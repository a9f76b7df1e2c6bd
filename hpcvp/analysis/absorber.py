"""One absorber: the network proposes, least squares refines, the criterion lists, and the posterior gives intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpcvp import flags
from hpcvp.analysis import cutout
from hpcvp.analysis.expert import fit_listed, is_seen
from hpcvp.analysis.frame import AbsorberRows, in_observed_frame
from hpcvp.analysis.proposal import decompose
from hpcvp.analysis.sightline import Prepared
from hpcvp.errors import InputError, suggest
from hpcvp.fitting import totals
from hpcvp.fitting.components import probabilities
from hpcvp.fitting.criteria import CRITERIA, DEFAULT_CRITERION
from hpcvp.fitting.data import AbsorberData
from hpcvp.fitting.decompose import Decomposition
from hpcvp.fitting.fit import Fit
from hpcvp.fitting.measure import Measurement, measure
from hpcvp.fitting.posterior import Budget, Posterior, sample
from hpcvp.physics.atomic import C_KMS, COMPANIONS, HIGH_IONS, UNKNOWN
from hpcvp.search.candidates import Absorber
from hpcvp.search.path import NEAR_QUASAR_KMS
from hpcvp.store.listed import ListedCloud
from hpcvp.store.records import Component, Generation, System

#: A found absorber below this confidence is flagged doubtful.
SURE = 0.95
_CHOICES = {
    "method": ("posterior", "fit"),
    "criterion": CRITERIA,
    "start": ("network", "residuals"),
    "widths": ("auto", "turbulent", "thermal", "both"),
}
# A little under the 5σ and 3σ of detection, since the fitted continuum takes its share of a weak line.
_CONFIRMED_SIGMAS, _CONFIRMED_WIDTH = (4.0, 2.2), 3.5


@dataclass(frozen=True)
class Settings:
    """How absorbers are fitted. See ``fit``."""

    method: str = "posterior"
    criterion: str = DEFAULT_CRITERION
    start: str = "network"
    widths: str = "auto"
    companions: bool = True
    alpha: bool = False
    effort: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"--{name} cannot be '{getattr(self, name)}'; {suggest(getattr(self, name), choices)}")
        if not 0.1 <= self.effort <= 1000:
            raise InputError(f"--effort cannot be {self.effort}; give a number from 0.1 to 1000")
        if self.seed < 0:
            raise InputError(f"--seed cannot be {self.seed}; give 0 or more")


class Solved(NamedTuple):
    fit: Fit
    posterior: Posterior | None
    measurement: Measurement
    history: list[Generation]


def solve_absorber(data: AbsorberData, settings: Settings, *, must_show: bool = False) -> Solved | None:
    """Find an absorber's clouds and measure it. With ``must_show``, None if the fit does not find both members."""
    search = Decomposition(data, settings.criterion)
    fit = decompose(search, settings.start)
    if must_show or settings.method == "fit":
        solved = _measured(fit, None, settings, search.history)
        if must_show and not _is_confirmed(solved.measurement):
            return None
        if settings.method == "fit" or not _can_be_sampled(fit):
            return solved
    posterior = _sampled(fit, settings)
    if posterior is not None and (probabilities(fit, posterior)[~fit.clouds.is_metal] < 0.5).any():
        # The criterion has settled on interlopers that the posterior gives to the absorber, or does without.
        lines = np.bincount(posterior.owner, ~posterior.clouds.is_metal)
        typical = np.flatnonzero(lines == np.sort(lines)[len(lines) // 3])[-1]
        fit = search.relist(fit, posterior[typical].clouds)
    return _measured(fit, posterior, settings, search.history)


def _can_be_sampled(fit: Fit) -> bool:
    """Unresolved data say nothing of clouds, and their widths need no posterior."""
    return not fit.data.is_unresolved and bool(fit.clouds.present[:, 0].any())


def _sampled(fit: Fit, settings: Settings, *, fixed_number: bool = False) -> Posterior | None:
    if settings.method == "fit" or not _can_be_sampled(fit):
        return None
    ions = np.flatnonzero(fit.clouds.present[:, :-1].any(axis=0)) if fixed_number else totals.detected_ions(fit)
    return sample(fit, ions, settings.seed, fixed_number=fixed_number, budget=Budget().times(settings.effort))


def _measured(
    fit: Fit, posterior: Posterior | None, settings: Settings, history: list[Generation], *, is_listed: bool = False
) -> Solved:
    found = measure(fit, posterior, criterion=settings.criterion, seed=settings.seed, is_listed=is_listed)
    return Solved(fit, posterior, found, history)


def _is_confirmed(found: Measurement) -> bool:
    """Whether the Voigt fit, with its own continuum and interlopers, still finds both members of a candidate."""
    # An unresolved line is as wide as the continuum's own errors, so its width must stand out from those too.
    system = found.system
    if system.flags & flags.UNRESOLVED and not system.ew_rest > _CONFIRMED_WIDTH * system.ew_rest_err:
        return False
    return not system.flags & (flags.NOT_DETECTED | flags.NO_DATA) and all(
        sigmas > least for sigmas, least in zip(found.member_sigmas, _CONFIRMED_SIGMAS, strict=False)
    )


def fit_absorber(
    prepared: Prepared, absorber: Absorber, settings: Settings, listed: Sequence[ListedCloud], *, must_show: bool
) -> AbsorberRows | None:
    """An absorber's records. ``listed`` clouds are refitted, with none added or removed."""
    others = [cloud.ion for cloud in listed if cloud.ion != UNKNOWN] or COMPANIONS.get(
        absorber.ion, ()
    ) * settings.companions
    wanted = list(dict.fromkeys([absorber.ion, *others]))
    observations, offsets, left_out = prepared.observe(
        absorber, wanted, needs_q=settings.alpha, every_line=bool(listed)
    )
    covered = {line.ion for seen in observations for line in seen.stretch.lines}
    if absorber.ion not in covered:
        if settings.alpha and all(np.isnan(line.q) for line in prepared.table.ions[absorber.ion]):
            prepared.notes.append(f"--alpha needs q values, and {absorber.ion} has none; give them with --atomic")
        z = math.expm1(absorber.centre / C_KMS)
        empty = (
            System(ion=absorber.ion, z=z, flags=flags.NO_DATA),
            [Component(ion=absorber.ion, z=z, flags=flags.NO_DATA)],
        )
        return None if must_show else AbsorberRows(*empty)
    (low, high), margin = cutout.extent(absorber), cutout.margin_kms(prepared.whole)
    widths = "both" if settings.widths == "auto" and absorber.ion in HIGH_IONS else settings.widths
    ions, reach = [ion for ion in wanted if ion in covered], (low - margin / 2, high + margin / 2)
    data = AbsorberData(observations, ions, reach, widths, settings.alpha)
    if listed:
        seen = [cloud for cloud in listed if is_seen(cloud, data, absorber.centre)]
        prepared.refitted.update(seen)
        fit, is_constrained = fit_listed(seen, data, absorber.centre)
        posterior = None if is_constrained else _sampled(fit, settings, fixed_number=True)
        solved: Solved | None = _measured(fit, posterior, settings, [], is_listed=True)
    else:
        solved = solve_absorber(data, settings, must_show=must_show)
    if solved is None:
        return None

    bits = (
        solved.measurement.system.flags
        | flags.FILE_LEFT_OUT * left_out
        | flags.NOT_DETECTED * (not absorber.is_detected)
    )
    if prepared.z_qso is not None and absorber.centre > C_KMS * math.log1p(prepared.z_qso) - NEAR_QUASAR_KMS:
        bits |= flags.NEAR_QUASAR
    if absorber.confidence < SURE or (
        absorber.confidence < 1 - 1e-9 and bits & flags.POOR_FIT and bits & flags.BLENDED
    ):
        bits |= flags.DOUBTFUL
    rows = in_observed_frame(solved.measurement, solved.fit.data, solved.posterior, absorber.centre, offsets)
    return rows._replace(
        system=rows.system._replace(flags=bits, confidence=absorber.confidence), generations=solved.history
    )
