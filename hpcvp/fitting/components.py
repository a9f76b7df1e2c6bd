"""The listed clouds as rows: one for each ion, a measurement or a limit."""

from collections.abc import Sequence

import numpy as np

from hpcvp import flags
from hpcvp.fitting import fit as fitting
from hpcvp.fitting import importance
from hpcvp.fitting.fit import Fit, Solution
from hpcvp.fitting.intervals import Interval
from hpcvp.fitting.likelihood import Problem, Workspace, upper_limit
from hpcvp.fitting.posterior import Posterior
from hpcvp.fitting.solver import Effort
from hpcvp.fitting.verdicts import is_unresolved
from hpcvp.jit import kernel
from hpcvp.physics.atomic import THERMAL_KMS, UNKNOWN
from hpcvp.physics.clouds import Clouds
from hpcvp.physics.scene import ABSENT, COLUMN, MIN_B, THERMAL, B, Scene, V
from hpcvp.store.records import Component


@kernel
def _limit(scene: Scene, problem: Problem, work: Workspace, theta: np.ndarray, place: int, tolerance: float) -> float:
    return upper_limit(scene, problem, work, theta, place, tolerance)


@kernel
def _exact(
    scene: Scene,
    problem: Problem,
    work: Workspace,
    sampler: importance.Sampler,
    theta: np.ndarray,
    chi2: float,
    tolerance: float,
) -> float:
    return importance.sample_posterior(scene, problem, work, sampler, theta, chi2, tolerance)[0]


def _only(clouds: Clouds, ions: np.ndarray) -> Clouds:
    """Faint stand-ins for ``clouds``, which have just the ions in a mask."""
    return Clouds.metals(clouds.v, clouds.b, 0, np.tile(np.where(ions, 9.0, ABSENT), (len(clouds), 1)))


def _upper_limit(fit: Fit, clouds: Clouds, cloud: int, ion: int) -> Component:
    """The 3σ limit on an ion that a cloud lacks."""
    data = fit.data
    spans = data.spans(data.footprint(_only(clouds[cloud], np.arange(len(data.ions)) == ion), margin=2))
    problem, _ = fitting.pose(data, fit.prior, clouds, np.zeros(clouds.rows.shape, bool), spans, calibrate=False)
    theta, place = Solution(fit.head, clouds).theta, int(fit.place(cloud, COLUMN + ion))
    limit = _limit(data.scene, problem, data.work, theta, place, data.tolerance)
    return Component(
        ion=data.ions[ion], logn=limit, flags=flags.NOT_DETECTED | (flags.UPPER_LIMIT if limit > 0 else flags.NO_DATA)
    )


def limits_alone(fit: Fit) -> list[Component]:
    """Upper limits where no cloud was found, for a line about as wide as the LSF at v = 0."""
    assumed = Clouds.metals(0, min(max(2 * fit.data.sigma, 5), 30), 0, [ABSENT] * len(fit.data.ions)) + fit.clouds
    return [_upper_limit(fit, assumed, 0, ion) for ion in range(len(fit.data.ions))]


def cloud_rows(fit: Fit, cloud: int, errors: Clouds, bits: np.ndarray) -> list[Component]:
    """One cloud's rows, with Gaussian ``errors`` and the flags in ``bits``, which has one for each ion."""
    data, own = fit.data, fit.clouds[cloud]
    width, share, pair = own.b[0], own.thermal[0], fit.covariance(fit.place(cloud, np.array([B, THERMAL])))
    masses = {line.ion: line.mass for line in data.lines.transitions}

    def propagated(value: float, *slopes: float) -> Interval:
        return Interval.gaussian(value, np.sqrt(max(slopes @ pair @ slopes, 0)))

    shared = Interval.gaussian(own.v[0], errors.v[cloud]).named("v")
    if own.is_metal[0] and (data.widths == "thermal" or pair[1, 1] > 0):
        kelvin, rest = masses[data.ions[0]] / THERMAL_KMS**2, np.sqrt(max(1 - share, 0.01))
        heat = propagated(kelvin * share * width**2, 2 * kelvin * share * width, kelvin * width**2)
        shared |= heat.named("temperature", ends=False)
        shared |= propagated(width * np.sqrt(max(1 - share, 0)), rest, -width / (2 * rest)).named("b_turb", ends=False)
    rows = []
    for ion, name in enumerate(data.ions) if own.is_metal[0] else [(len(data.ions), UNKNOWN)]:
        excess = masses[data.ions[0]] / masses.get(name, masses[data.ions[0]]) - 1
        b = width * np.sqrt(1 + share * excess)
        breadth = propagated(b, b / width, width**2 * excess / (2 * b))
        if own.logn[0, ion] > ABSENT:
            row = Component(ion=name, **Interval.gaussian(own.logn[0, ion], errors.logn[cloud, ion]).named("logn"))
        else:
            row = _upper_limit(fit, fit.clouds, cloud, ion)
        rows.append(
            row._replace(**shared, **breadth._replace(lo=max(breadth.lo, 0)).named("b"), flags=row.flags | bits[ion])
        )
    return rows


def cloud_flags(fit: Fit) -> np.ndarray:
    """For each (cloud, ion): whether it is undetermined, on a bound, or blended with an interloper."""
    data, clouds, bits = fit.data, fit.clouds, np.zeros(fit.clouds.present.shape, int)
    for marked, bit in ((fit.undetermined.clouds, flags.SINGULAR), (fit.on_bound, flags.OUTSIDE_MODEL)):
        bits |= bit * ((marked.logn | (marked.v | marked.b)[:, None]) & clouds.present)
    bits[:, :-1] |= flags.BLENDED * (shaded(fit) | _under(fit, data.footprint(clouds[~clouds.is_metal])))
    return bits


def shaded(fit: Fit) -> np.ndarray:
    """For each (cloud, ion): whether another absorber's line lies on it."""
    return _under(fit, fit.data.shade < 0.9)


def _under(fit: Fit, pixels: np.ndarray) -> np.ndarray:
    data, clouds = fit.data, fit.clouds
    if not pixels.any():
        return np.zeros((len(clouds), len(data.ions)), bool)
    cores = data.footprints(_only(clouds, np.ones(len(data.ions), bool)), margin=-1.5)
    under = np.diff(np.append(0, np.cumsum(pixels))[cores])[..., 0] > 0
    return under @ (data.lines.ion[:, None] == np.arange(len(data.ions))) & clouds.is_metal[:, None]


def with_exact_posterior(fit: Fit, rows: Sequence[Component]) -> list[Component]:
    """The rows of an absorber's only cloud, with the percentiles of v, b and the lead's log N under a flat prior."""
    data, cloud, labels = fit.data, int(fit.clouds.is_metal.argmax()), fit.free.astype(int)
    labels[cloud, [V, B, COLUMN]] = 2, 3, 4  # which puts them last
    problem, n = fitting.pose(data, fit.prior, fit.clouds, labels, data.everywhere, calibrate=True)
    best, sampler = fitting.solve(data, fit.solution, problem, n, Effort()), importance.build_sampler(n)
    if (
        _exact(data.scene, problem, data.work, sampler, best.theta, best.cost, data.tolerance)
        < importance.WANTED_SAMPLES / 3
    ):
        return list(rows)
    columns = [importance.MEDIAN, importance.DEVIATION, importance.LOW, importance.HIGH]
    v, b, logn = (Interval(*values) for values in sampler.summary[:, columns].tolist())
    shared = v.named("v") | b.named("b") if fit.clouds.thermal[cloud] == 0 else v.named("v")
    return [
        rows[0]._replace(**v.named("v"), **b.named("b"), **logn.named("logn")),
        *(row._replace(**shared) for row in rows[1:]),
    ]


def with_resolution_flag(fit: Fit, row: Component) -> Component:
    return row._replace(
        flags=row.flags | flags.UNRESOLVED * (fit.data.is_unresolved or is_unresolved(row.b_lo, row.b_err, MIN_B))
    )


def probabilities(fit: Fit, posterior: Posterior) -> np.ndarray:
    """For each listed cloud, the share of the posterior's models that have it too.

    A model's clouds each count towards the listed one of their kind that they are most like, if they overlap it. It
    is there if they add up to a third of its equivalent width.
    """
    data, listed, drawn = fit.data, fit.clouds, posterior.clouds

    def widths(clouds: Clouds) -> tuple[np.ndarray, np.ndarray]:
        tau = (clouds.columns * data.opacity).max(axis=1) / clouds.b
        return np.hypot(clouds.b, data.sigma), clouds.b * np.sqrt(2 * np.log1p(np.pi / 2 * tau**2))

    (own_width, own_area), (width, area) = widths(listed), widths(drawn)
    apart = abs(drawn.v[:, None] - listed.v) / (width[:, None] + own_width)
    unlike = (2 * apart) ** 2 + np.log(width[:, None] / own_width) ** 2
    unlike[(drawn.is_metal[:, None] != listed.is_metal) | (apart > 1)] = np.inf
    found = np.zeros((len(posterior), len(listed)))
    np.add.at(found, (posterior.owner, unlike.argmin(axis=1)), area * np.isfinite(unlike.min(axis=1)))
    return (found > own_area / 3).mean(axis=0)
