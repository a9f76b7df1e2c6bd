"""From a fit, and its posterior if there is one, to the records that are published."""

from typing import Any, NamedTuple

import numpy as np

from hpcvp import flags
from hpcvp.fitting import components, totals
from hpcvp.fitting.alpha import measure_alpha
from hpcvp.fitting.criteria import CRITERIA, SPIC_WEIGHTS, criterion_value, spic_penalty
from hpcvp.fitting.equivalent_widths import LineMeasurer, calibration
from hpcvp.fitting.fit import Fit, solve
from hpcvp.fitting.importance import WANTED_SAMPLES
from hpcvp.fitting.intervals import PERCENTILES, Interval
from hpcvp.fitting.posterior import Posterior
from hpcvp.fitting.trials import TRIAL
from hpcvp.fitting.verdicts import IN_LINE, POOR_SIGMAS, chi2_sigmas
from hpcvp.physics.atomic import Transition
from hpcvp.physics.forward import transmission
from hpcvp.physics.scene import ALPHA, PER_SEGMENT, SHIFT, ZERO
from hpcvp.store.records import Component, Line, Segment, System, Total

# Real noise is never known so well that a χ² per pixel below these means a wrong model: overall, and in the lines.
_POOR_OVERALL, _POOR_IN_LINES = 1.3, 1.6
#: A catalogue keeps this many of the posterior's models.
KEPT_SAMPLES = 100


class Measurement(NamedTuple):
    """An absorber's records, with velocities about the data's zero, and no redshifts yet."""

    system: System
    components: list[Component]
    totals: list[Total]
    lines: list[Line]
    segments: list[Segment]
    pixels: dict[str, np.ndarray]
    middle: float  # the velocity at which the lead's optical depth reaches half its total
    member_sigmas: list[float]  # the significance of each of the lead's lines, strongest first
    is_crossed: bool  # whether another absorber's line lies on one of the lead's


def measure(
    fit: Fit,
    posterior: Posterior | None,
    *,
    criterion: str,
    seed: int,
    is_listed: bool = False,
) -> Measurement:
    """``is_listed`` says that the clouds are a user's."""
    fit = fit.from_data_alone()
    faint = {} if is_listed else totals.faint_ions(fit)
    data, metals, system = fit.data, int(fit.clouds.is_metal.sum()), _quality(fit, posterior)
    # Where the model fits poorly, its widths are not those of the pixels.
    trusted = None if posterior is None or system.flags & flags.POOR_FIT else posterior.thinned(4 * KEPT_SAMPLES)
    measurer = LineMeasurer(fit, trusted)
    lines = {line: measurer.row(line) for line in measurer.profiles}
    lead = sorted((line for line in lines if line.ion == data.ions[0]), key=lambda line: -line.strength)
    system = system._replace(**_lead_widths(measurer, lead, lines, seed, metals > 0))
    if data.alpha:
        system = system._replace(**measure_alpha(fit, posterior, seed).named("dalpha"))
    if fit.prior.is_partly_covered:
        system = system._replace(**_covering(fit, posterior).named("covering", ends=False))

    clouds = _clouds(fit, posterior, criterion, is_exact=posterior is not None and metals == 1 and not is_listed)
    rows, sums = [row for own in clouds.values() for row in own], []
    rows = (
        rows if metals else components.limits_alone(fit) + [row._replace(component=row.component + 1) for row in rows]
    )
    for ion, name in enumerate(data.ions):
        own_lines = [row for row in lines.values() if row.ion == name]
        total = totals.total(fit, ion, posterior, faint, [row for row in rows if row.ion == name], own_lines)
        if (
            data.is_unresolved
            and not _is_thin(own_lines, list(lines.values()))
            and not total.flags & flags.NOT_DETECTED
        ):
            total = totals.as_apparent_limit(total, own_lines)
        if total.flags & flags.LOWER_LIMIT and own_lines:
            rows = _with_lower_limits(fit, measurer, list(clouds), rows, ion, total)
        sums.append(total._replace(flags=total.flags | system.flags & (flags.NOT_CONVERGED | flags.PARTLY_COVERED)))
    rows = [row._replace(flags=row.flags | system.flags) for row in rows]

    is_crossed = bool(components.shaded(fit)[:, 0].any())
    own = [row.flags for row in rows if row.ion == data.ions[0]]
    bits = sums[0].flags | int(np.bitwise_or.reduce(own)) & (flags.BLENDED | flags.SINGULAR | flags.OUTSIDE_MODEL)
    bits |= flags.UNRESOLVED * (data.is_unresolved or all(each & flags.UNRESOLVED for each in own))
    bits |= flags.MISSING_PIXELS * (any(lines[line].flags & flags.MISSING_PIXELS for line in lead[:2]))
    bits |= flags.NO_DATA * (not lead) | flags.SINGULAR * bool(fit.undetermined.head[ALPHA])
    system = system._replace(flags=system.flags | bits, n_components=metals, n_interlopers=len(fit.clouds) - metals)
    if metals:
        system = system._replace(
            **Interval(*(getattr(sums[0], "logn" + end) for end in ("", "_err", "_lo", "_hi"))).named("logn_total")
        )
    middle = measurer.median_velocity(lead[0]) if lead and metals else 0.0
    sigmas = [measurer.sigmas(line) for line in lead]
    return Measurement(
        system, rows, sums, list(lines.values()), _segments(fit), _pixels(fit, posterior), middle, sigmas, is_crossed
    )


def _is_thin(own: list[Line], every: list[Line]) -> bool:
    """Whether an ion's unresolved lines are too weak to hide saturated clouds.

    They are if two of them have nearly the ratio of their strengths, or one is a third as wide as the widest of all.
    """
    seen = sorted(
        (line for line in own if not line.flags & flags.UPPER_LIMIT), key=lambda line: -line.f * line.wavelength
    )
    if seen and seen[-1].ew_rest / seen[-1].wavelength < max(line.ew_rest / line.wavelength for line in every) / 3:
        return True
    if len(seen) < 2 or seen[-1].ew_rest <= 0:
        return False
    strong, weak = seen[-2:]
    ratio, thin = strong.ew_rest / weak.ew_rest, strong.f * strong.wavelength**2 / (weak.f * weak.wavelength**2)
    return ratio - 2 * np.hypot(strong.ew_rest_err, ratio * weak.ew_rest_err) / weak.ew_rest > (1 + thin) / 2


def _quality(fit: Fit, posterior: Posterior | None) -> System:
    """The criteria, χ² on the scale of single pixels, and the noise beside the lead ion's strongest line."""
    data, valid = fit.data, fit.data.weight > 0
    first = data.observations[data.lines.segment[np.argmax(data.lines.opacity * (data.lines.ion == 0))]]
    scales = np.array([(seen.noise_line / seen.noise_pixel) ** 2 for seen in data.observations])
    squares, pixels, absorbed = (
        fit.residual**2 * scales[data.segment_of],
        int(valid.sum()),
        valid & (fit.depth > IN_LINE),
    )
    tests = ((squares.sum(), pixels - fit.n, _POOR_OVERALL), (squares[absorbed].sum(), absorbed.sum(), _POOR_IN_LINES))
    is_poor = any(chi2 > worst * dof and chi2_sigmas(chi2, dof) > POOR_SIGMAS for chi2, dof, worst in tests)
    is_settled = fit.solution.converged and (posterior is None or posterior.effective >= WANTED_SAMPLES / 10)
    clear = first.error[(first.error > 0) & (first.flux > 0.8)]
    # The criteria are those of the least χ², which the prior stops the fit just short of.
    least, k = solve(data, fit.solution, fit.problem, fit.n, TRIAL).cost, np.count_nonzero(fit.free, axis=1)
    criteria: dict[str, Any] = {
        name.replace("-", "_"): criterion_value(name, least, k, fit.strengths[0].sum(axis=1), pixels)
        for name in CRITERIA
    }
    return System(
        ion=data.ions[0],
        chi2=squares.sum(),
        dof=pixels - fit.n,
        snr=first.noise_line / first.noise_pixel / np.median(clear if len(clear) else first.error[first.error > 0]),
        noise_pixel=first.noise_pixel,
        noise_line=first.noise_line,
        effective_samples=np.nan if posterior is None else posterior.effective,
        flags=flags.POOR_FIT * is_poor
        | flags.NOT_CONVERGED * (not is_settled)
        | flags.PARTLY_COVERED * fit.prior.is_partly_covered,
        **criteria,
    )


def _covering(fit: Fit, posterior: Posterior | None) -> Interval:
    if posterior is None:
        return Interval.gaussian(1 - fit.head[1 + ZERO], fit.errors.head[1 + ZERO])
    return Interval.of(1 - posterior.heads[:, 1 + ZERO])


def _lead_widths(
    measurer: LineMeasurer, lead: list[Transition], rows: dict[Transition, Line], seed: int, is_found: bool
) -> dict[str, Any]:
    """The system's columns that come from the ``lead`` ion's lines, which are strongest first."""
    widths = [
        Interval(row.ew_rest, row.ew_rest_err, row.ew_rest_lo, row.ew_rest_hi) for row in map(rows.__getitem__, lead)
    ]
    columns = (widths[0].named("ew_rest") if lead else {}) | (
        widths[1].named("ew_rest_2", ends=False) if lead[1:] else {}
    )
    if not lead or not is_found:
        return columns
    if lead[1:] and measurer.is_sampled(lead[0]):
        ratios = measurer.sampled_widths(lead[0]) / measurer.sampled_widths(lead[1])
        columns |= Interval.of(ratios).named("doublet_ratio", ends=False)
    elif lead[1:] and widths[1].value > 0:
        ratio = widths[0].value / widths[1].value
        error = np.hypot(widths[0].err, ratio * widths[1].err) / widths[1].value
        columns |= Interval.gaussian(ratio, error).named("doublet_ratio", ends=False)
    # Optical depths come from the strongest line that keeps a fifth of its light, or else from the weakest.
    thin = next((line for line in lead if measurer.clearest(line).flux.min() > 0.2), lead[-1])
    columns |= {"logn_aod": rows[thin].logn_aod, "logn_aod_err": rows[thin].logn_aod_err}
    return columns | measurer.velocity_spread(thin, seed).named("dv90")


def _clouds(fit: Fit, posterior: Posterior | None, criterion: str, *, is_exact: bool) -> dict[int, list[Component]]:
    """The rows of each cloud by its number in the fit, with the metals first."""
    k, strength, errors, bits = (
        np.count_nonzero(fit.free, axis=1),
        fit.strengths[0].sum(axis=1),
        fit.errors.clouds,
        components.cloud_flags(fit),
    )
    if criterion in SPIC_WEIGHTS:
        penalties = spic_penalty(k, strength, SPIC_WEIGHTS[criterion])
    else:
        penalties = (
            criterion_value(criterion, 0, k, strength, int(np.count_nonzero(fit.data.weight))) / max(k.sum(), 1) * k
        )
    chances = np.full(len(k), np.nan) if posterior is None else components.probabilities(fit, posterior)
    found = {}
    for number, cloud in enumerate(np.argsort(~fit.clouds.is_metal, kind="stable").tolist()):
        rows = components.cloud_rows(fit, cloud, errors, bits[cloud])
        rows = components.with_exact_posterior(fit, rows) if is_exact and number == 0 else rows
        shared = {
            "component": number,
            "strength": strength[cloud],
            "penalty": penalties[cloud],
            "probability": chances[cloud],
        }
        found[cloud] = [components.with_resolution_flag(fit, row)._replace(**shared) for row in rows]
    return found


def _with_lower_limits(
    fit: Fit, measurer: LineMeasurer, clouds: list[int], rows: list[Component], ion: int, total: Total
) -> list[Component]:
    """Where a total is a limit, so are its thickest cloud and every other that is thick in all its lines."""
    tau, changed = fit.clouds.columns[:, ion] * fit.data.weakest[ion] / fit.clouds.b, []
    for row in rows:
        cloud = clouds[row.component]
        if row.ion == total.ion and tau[cloud] > 0 and (tau[cloud] >= min(tau.max(), 2) or fit.data.is_unresolved):
            is_all = np.count_nonzero(tau) == 1
            limit = (
                total.logn if is_all else min(measurer.apparent_column(fit.clouds[cloud], ion), row.logn, total.logn)
            )
            is_fixed = row.logn_err == 0
            row = row if is_fixed else row._replace(logn=limit, flags=row.flags | flags.LOWER_LIMIT)  # noqa: PLW2901
        changed.append(row)
    return changed


def _segments(fit: Fit) -> list[Segment]:
    errors, segments = fit.errors.head, []
    for index, seen in enumerate(fit.data.observations):
        shift, zero = 1 + PER_SEGMENT * index + SHIFT, 1 + PER_SEGMENT * index + ZERO
        segments.append(
            Segment(
                file=seen.file,
                pixels=len(seen.flux),
                shift=fit.head[shift],
                shift_err=errors[shift],
                zero=fit.head[zero],
                zero_err=errors[zero],
                noise_pixel=seen.noise_pixel,
                noise_line=seen.noise_line,
            )
        )
    return segments


def _pixels(fit: Fit, posterior: Posterior | None) -> dict[str, np.ndarray]:
    """With the fitted continuum divided out, and errors on the scale of single pixels."""
    data, (level, zero), band = fit.data, calibration(fit, fit.head), np.full((3, fit.data.pixels), np.nan)
    if posterior is not None:
        kept, models = posterior.thinned(KEPT_SAMPLES), []
        for model in map(kept.__getitem__, range(len(kept))):
            own_level, own_zero = calibration(fit, model.head)
            models.append(own_level / level * (own_zero + (1 - own_zero) * transmission(data.scene, model.theta)))
        band = np.percentile(models, PERCENTILES, axis=0)
    seen, shade = data.observations, data.shade
    return {
        "position": data.scene.position,
        "width": data.scene.width,
        "flux": data.flux * shade / level,
        "error": np.concatenate([each.error * (each.noise_pixel / each.noise_line) for each in seen]) * shade / level,
        "continuum": np.concatenate([each.continuum for each in seen]) * level,
        "model": (1 - (1 - zero) * fit.depth) * shade,
        "model_lo": band[0] * shade,
        "model_hi": band[2] * shade,
        "resolution": np.concatenate([np.broadcast_to(each.stretch.resolution, each.flux.shape) for each in seen]),
    }
