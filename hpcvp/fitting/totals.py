"""Each ion's summed column: a measurement, a lower limit or an upper limit."""

from collections.abc import Sequence

import numpy as np

from hpcvp import flags
from hpcvp.fitting import fit as fitting
from hpcvp.fitting.fit import Fit, Solution
from hpcvp.fitting.intervals import Interval
from hpcvp.fitting.posterior import Posterior
from hpcvp.fitting.solver import Effort
from hpcvp.fitting.trials import ION_EVIDENCE
from hpcvp.fitting.verdicts import UNBOUNDED_DEX
from hpcvp.physics.clouds import Clouds
from hpcvp.physics.detection import RED_SIGMA
from hpcvp.physics.forward import LN10
from hpcvp.physics.scene import ABSENT, COLUMN
from hpcvp.store.records import Component, Line, Total

# Only one cloud in fifteen is narrower than this, in km/s.
_NARROW_B = 2.0


def faint_ions(fit: Fit) -> dict[int, Interval]:
    """N in cm⁻² of each companion that no one cloud shows at 4σ, from giving it the lead ion's clouds in proportion."""
    data, metals, found = fit.data, fit.clouds.is_metal & fit.clouds.present[:, 0], {}
    for ion in np.flatnonzero(fit.evidence[:, :-1].max(axis=0, initial=0) < 4 * ION_EVIDENCE).tolist():
        if ion == 0 or not metals.any():
            continue
        # A black cloud's column is hardly known, so none counts for more than one whose weakest line has τ = 10.
        clouds, labels = fit.clouds.copy(), np.zeros(fit.free.shape, int)
        shares = np.minimum(clouds.columns[metals, 0], 10 * clouds.b[metals] / data.weakest[0])
        probe = 0.03 / (data.opacity[ion] * (shares / clouds.b[metals]).max())
        clouds.logn[:, ion] = ABSENT
        clouds.logn[metals, ion], labels[metals, COLUMN + ion] = np.log10(probe * shares), 2
        trial = fitting.fit(data, clouds, fit.prior.flat(), head=fit.head, free=labels, effort=Effort(0))
        step, error = trial.slot_covariance[-2, :-1] @ trial.gradient, np.sqrt(trial.slot_covariance[-2, -2])
        found[ion] = Interval.gaussian(probe * shares.sum() * (1 + LN10 * step), probe * shares.sum() * LN10 * error)
    return found


def detected_ions(fit: Fit) -> np.ndarray:
    """The numbers of the ions that reach 3σ."""
    faint = faint_ions(fit)
    return np.flatnonzero([_is_detected(fit, ion, faint) for ion in range(len(fit.data.ions))])


def _is_detected(fit: Fit, ion: int, faint: dict[int, Interval]) -> bool:
    return faint[ion].value > RED_SIGMA * faint[ion].err if ion in faint else bool(fit.clouds.present[:, ion].any())


def can_hide(fit: Fit, ion: int, logn: np.ndarray) -> bool:
    """Whether a narrow cloud with these columns could lie in one of an ion's black cores and change χ² by under 2σ.

    If so, only the prior says that there is none, and the data leave the total's upper end to it.
    """
    data, clouds = fit.data, fit.clouds
    tau = clouds.columns[:, ion] * data.weakest[ion] / clouds.b
    pixels = data.pixel_at(clouds.v)[data.lines.ion == ion]
    is_black = (np.append((1 - fit.depth) * data.weight, 0)[pixels] < 1.5).all(axis=0) & (tau > 1)
    for cloud in np.flatnonzero(is_black)[np.argsort(-tau[is_black])[:6]]:
        hidden = Clouds.metals(clouds.v[cloud], _NARROW_B, 0, logn)
        trial = clouds + hidden
        problem, _ = fitting.pose(
            data, fit.prior.flat(), trial, np.zeros(trial.rows.shape, bool), data.everywhere, calibrate=False
        )
        fitting.solve(data, Solution(fit.head, trial), problem, 0, Effort(0))
        if np.square(data.work.residual[: data.pixels], dtype=float).sum() < fit.chi2 + ION_EVIDENCE:
            return True
    return False


def total(
    fit: Fit,
    ion: int,
    posterior: Posterior | None,
    faint: dict[int, Interval],
    components: Sequence[Component],
    lines: Sequence[Line],
) -> Total:
    """``components`` and ``lines`` are the ion's own. ``fit`` has the covariance of the data alone."""
    data, clouds = fit.data, np.flatnonzero(fit.clouds.present[:, ion])
    row = Total(ion=data.ions[ion], n_components=len(clouds))
    is_sampled = posterior is not None and posterior.clouds.present[:, ion].any()
    if not is_sampled and not _is_detected(fit, ion, faint):
        limits = [each.logn for each in components if each.flags & flags.UPPER_LIMIT]
        limit = (
            np.log10(max(faint[ion].value, 0) + RED_SIGMA * faint[ion].err)
            if ion in faint
            else max(limits, default=np.nan)
        )
        return row._replace(logn=limit, flags=flags.NOT_DETECTED | (flags.UPPER_LIMIT if limit > 0 else flags.NO_DATA))
    if posterior is not None and is_sampled:
        found = Interval.of(posterior.totals[:, ion])
        # The prior's tail lifts the whole posterior of such a column, so that its 5th percentile would fail too often.
        least = found.value - RED_SIGMA * (found.value - found.lo)
        # A thin ion shows what a black companion hides. But where the lead is black, no ratio to it can be measured.
        every = np.where((np.arange(len(data.ions)) == 0) | (ion > 0), np.median(posterior.totals, axis=0), ABSENT)
        if 2 * (found.hi - found.value) > UNBOUNDED_DEX or can_hide(fit, ion, every):
            return row._replace(**found._replace(value=least).named("logn"), flags=flags.LOWER_LIMIT)
        return row._replace(**found.named("logn"))
    if ion in faint:
        return row._replace(
            **Interval.gaussian(np.log10(faint[ion].value), faint[ion].err / faint[ion].value / LN10).named("logn")
        )
    found = _summed(fit, ion, components)
    row = row._replace(**found.named("logn"), flags=flags.SINGULAR * (found.err > 1))
    is_thick = (fit.clouds.columns[:, ion] * data.opacity[ion] > fit.clouds.b).any()
    alone = np.where(np.arange(len(data.ions)) == ion, found.value, ABSENT)
    is_open = is_thick and found.err > 0 and (2 * found.err > UNBOUNDED_DEX or can_hide(fit, ion, alone))
    return as_apparent_limit(row, lines) if is_open else row


def as_apparent_limit(row: Total, lines: Sequence[Line]) -> Total:
    """A total as a lower limit. Hidden saturation only adds to an apparent column, whatever the clouds are."""
    apparent = [line.logn_aod - 1.645 * line.logn_aod_err for line in lines if np.isfinite(line.logn_aod_err)]
    return row._replace(logn=min(max(apparent, default=row.logn_lo), row.logn), flags=flags.LOWER_LIMIT)


def _summed(fit: Fit, ion: int, components: Sequence[Component]) -> Interval:
    """The errors of blended clouds largely cancel, so the sum takes the full covariance."""
    clouds = np.flatnonzero(fit.clouds.present[:, ion])
    columns = fit.clouds.columns[clouds, ion]
    shares = columns / columns.sum()
    # Clouds with only a limit add nothing to the sum, but each may hold a third of its 3σ limit.
    limits = np.array([row.logn for row in components if row.flags & flags.UPPER_LIMIT])
    unseen = np.sum((10**limits / (RED_SIGMA * LN10 * columns.sum())) ** 2)
    variance = max(shares @ fit.covariance(fit.place(clouds, COLUMN + ion)) @ shares, 0) + unseen
    return Interval.gaussian(np.log10(columns.sum()), np.sqrt(variance))
