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
from hpcvp.physics.atomic import C_KMS, HIGH_IONS, UNKNOWN
from hpcvp.search.candidates import SURE, Absorber
from hpcvp.search.path import NEAR_QUASAR_KMS
from hpcvp.store.listed import ListedCloud
from hpcvp.store.records import Component, Generation, System, Total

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
    also: tuple[str, ...] = ()
    skip_line: tuple[str, ...] = ()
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
    if posterior is not None and (probabilities(fit, posterior)[~fit.clouds.is_metal] < 0.2).any():
        # The criterion has settled on interlopers that the posterior, by four to one, gives to the absorber or drops.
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
    # A member under another absorber's line cannot show as it would alone.
    sigmas = [max(found.member_sigmas[:2], default=0)] if found.is_crossed else found.member_sigmas
    return not system.flags & (flags.NOT_DETECTED | flags.NO_DATA) and all(
        each > least for each, least in zip(sigmas, _CONFIRMED_SIGMAS, strict=False)
    )


class Observed(NamedTuple):
    """An absorber's data, the offset given to each file, and whether any file was left out."""

    data: AbsorberData
    offsets: dict[int, float]
    has_left_out: bool


def observed(
    prepared: Prepared,
    absorber: Absorber,
    ions: Sequence[str],
    settings: Settings,
    light: cutout.Light | None,
    *,
    is_listed: bool = False,
) -> Observed | None:
    """None if no line of the lead ion has pixels."""
    table = prepared.table.without(settings.skip_line, without_q=settings.alpha)
    needed = ions if is_listed else [absorber.ion, *settings.also]
    observations, offsets, left_out = prepared.observe(absorber, ions, table, needed, light, every_line=is_listed)
    covered = {line.ion for seen in observations for line in seen.stretch.lines}
    if absorber.ion not in covered:
        if settings.alpha and all(np.isnan(line.q) for line in prepared.table.ions[absorber.ion]):
            prepared.notes.append(f"--alpha needs q values, and {absorber.ion} has none; give them with --atomic")
        return None
    (low, high), margin = cutout.extent(absorber), cutout.margin_kms(prepared.whole)
    widths = "both" if settings.widths == "auto" and absorber.ion in HIGH_IONS else settings.widths
    reach = low - margin / 2, high + margin / 2
    return Observed(
        AbsorberData(observations, [ion for ion in ions if ion in covered], reach, widths, settings.alpha),
        offsets,
        left_out,
    )


def refit_absorber(
    prepared: Prepared, absorber: Absorber, settings: Settings, listed: Sequence[ListedCloud]
) -> AbsorberRows:
    """The records of a user's own clouds, to which none is added."""
    ions = list(dict.fromkeys([absorber.ion, *(cloud.ion for cloud in listed if cloud.ion != UNKNOWN)]))
    if (seen := observed(prepared, absorber, ions, settings, None, is_listed=True)) is None:
        return _no_data(absorber)
    shown = [cloud for cloud in listed if is_seen(cloud, seen.data, absorber.centre)]
    prepared.refitted.update(shown)
    fit, is_constrained = fit_listed(shown, seen.data, absorber.centre, settings.criterion)
    posterior = None if is_constrained else _sampled(fit, settings, fixed_number=True)
    return _rows(prepared, absorber, seen, _measured(fit, posterior, settings, [], is_listed=True))


def fit_absorber(
    prepared: Prepared,
    absorber: Absorber,
    ions: Sequence[str],
    settings: Settings,
    light: cutout.Light,
    *,
    must_show: bool,
) -> tuple[AbsorberRows | None, Fit | None]:
    """An absorber's records and its listed model. With ``must_show``, neither if the fit does not bear it out."""
    if (seen := observed(prepared, absorber, ions, settings, light)) is None:
        return None if must_show else _no_data(absorber), None
    if (solved := solve_absorber(seen.data, settings, must_show=must_show)) is None:
        return None, None
    rows = _rows(prepared, absorber, seen, solved)
    lost = [Total(ion=ion, flags=flags.NO_DATA) for ion in ions if ion in settings.also and ion not in seen.data.ions]
    return rows._replace(totals=[*rows.totals, *lost]), solved.fit


def _no_data(absorber: Absorber) -> AbsorberRows:
    z = math.expm1(absorber.centre / C_KMS)
    return AbsorberRows(
        System(ion=absorber.ion, z=z, flags=flags.NO_DATA), [Component(ion=absorber.ion, z=z, flags=flags.NO_DATA)]
    )


def _rows(prepared: Prepared, absorber: Absorber, seen: Observed, solved: Solved) -> AbsorberRows:
    bits = (
        solved.measurement.system.flags
        | flags.FILE_LEFT_OUT * seen.has_left_out
        | flags.NOT_DETECTED * (not absorber.is_detected)
    )
    members = {line.name for line in prepared.table.ions[absorber.ion][:2] * prepared.table.has_doublet(absorber.ion)}
    bits |= flags.MISSING_PIXELS * bool(members - {row.line for row in solved.measurement.lines})
    if prepared.z_qso is not None and absorber.centre > C_KMS * math.log1p(prepared.z_qso) - NEAR_QUASAR_KMS:
        bits |= flags.NEAR_QUASAR
    system = solved.measurement.system
    is_mess = bits & flags.BLENDED and (bits & flags.POOR_FIT or system.n_interlopers > 2 * system.n_components)
    if absorber.confidence < SURE or (absorber.confidence < 1 - 1e-9 and is_mess):
        bits |= flags.DOUBTFUL
    rows = in_observed_frame(solved.measurement, solved.fit.data, solved.posterior, absorber.centre, seen.offsets)
    return rows._replace(
        system=rows.system._replace(flags=bits, confidence=absorber.confidence), generations=solved.history
    )
