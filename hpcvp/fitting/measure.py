"""From a fitted model to the numbers that are published, with their errors and flags."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hpcvp import flags
from hpcvp.fitting import equivalent_widths, importance
from hpcvp.fitting.criteria import CRITERIA, SPIC_WEIGHTS, criterion_value, spic_penalty
from hpcvp.fitting.engine import Engine, Model
from hpcvp.fitting.rivals import Rival, rival_variance
from hpcvp.fitting.saturation import black_columns, settle_saturation
from hpcvp.fitting.solver import Effort
from hpcvp.fitting.verdicts import IN_LINE, POOR_SIGMAS, UNBOUNDED_DEX, WIDE_B, chi2_sigmas
from hpcvp.physics.atomic import THERMAL_KMS, UNKNOWN
from hpcvp.physics.scene import ABSENT, ALPHA, COLUMN, PER_SEGMENT, SHIFT, THERMAL, ZERO, B, V

Row = dict[str, Any]
# Real noise is never known so well that a χ² per pixel below these means a wrong model: overall, and in the lines.
_POOR_OVERALL, _POOR_IN_LINES = 1.3, 1.6
# An unresolved doublet whose ratio may be below this, at 2σ, may hide saturated clouds.
_THIN_DOUBLET_RATIO = 1.5
_THIN_DEPTH = 0.8
# A total with a larger error than this is not determined at all.
_MEANINGLESS_DEX = 1.0


class Measurement(NamedTuple):
    """An absorber's rows. Velocities are about the engine's zero, and ``system["v"]`` is the optical-depth median."""

    system: Row
    components: list[Row]
    totals: list[Row]
    lines: list[Row]
    segments: list[Row]
    pixels: dict[str, np.ndarray]


def measure(
    engine: Engine,
    model: Model,
    *,
    criterion: str,
    seed: int,
    free: np.ndarray | None = None,
    rivals: Sequence[Rival] = (),
) -> Measurement:
    """Measure ``model``, the engine's latest fit. ``free`` is the expert's, where parameters were fixed or tied."""
    is_automatic = free is None
    free = engine.free_parameters(model.clouds) if free is None else free
    k, strength = np.count_nonzero(free, axis=1), model.strength.sum(axis=1)
    system = _fit_quality(engine, model)
    # The criteria are those of the least χ², which the search's prior against saturation stops just short of.
    best = engine.solve(model, engine.last, engine.last_count, Effort(30, 0.05))
    system |= {
        name.replace("-", "_"): criterion_value(name, best.chi2, k, strength, system["pixels"]) for name in CRITERIA
    }
    metals, summary = np.flatnonzero(model.is_metal), None
    limited = black_columns(engine, model)
    if len(metals) == 1 and is_automatic and not engine.is_unresolved:
        summary, samples, highest = engine.posterior(model, metals[0])
        limited[metals[0], 0] |= highest > summary[2, importance.MEDIAN] + UNBOUNDED_DEX
        system["flags"] |= flags.NOT_CONVERGED * (samples < importance.WANTED_SAMPLES / 3)
    if not engine.is_unresolved and (summary is None or limited[metals[0], 0]):
        settled, open_columns = settle_saturation(engine, model, free, limited)
        limited = open_columns
        if summary is None and open_columns.any():
            model = engine.fit(settled, Effort(0), free=free)
        elif summary is not None:  # a median halfway along the flat part of the curve of growth is no lower limit
            bound = min(settled.clouds[metals[0], COLUMN], summary[2, importance.LOW])
            summary[2, [importance.LOW, importance.MEDIAN]] = bound
    covariance, undetermined = engine.covariance()

    profiles = equivalent_widths.line_profiles(
        engine, model, covariance, *equivalent_widths.cloud_extents(engine, model)
    )
    lines = [{"transition": line, **equivalent_widths.measure_line(line, found)} for line, found in profiles.items()]
    lead = sorted(
        (row for row in lines if row["transition"].ion == engine.ions[0]), key=lambda row: -row["transition"].strength
    )
    system |= _lead_widths(lead, profiles, seed, bool(len(metals)))
    if engine.is_unresolved:
        ratio = system.get("doublet_ratio", 0) - 2 * system.get("doublet_ratio_err", 0)
        limited |= model.present & (not ratio > _THIN_DOUBLET_RATIO)

    f = SPIC_WEIGHTS.get(criterion)
    each = (
        (criterion_value(criterion, 0, k, strength, system["pixels"]) / max(k.sum(), 1) * k)
        if f is None
        else spic_penalty(k, strength, f)
    )
    components = []
    for number, cloud in enumerate([*metals, *np.flatnonzero(~model.is_metal)]):
        shared = {"component": number, "strength": strength[cloud], "penalty": each[cloud]}
        components += [row | shared for row in _cloud_rows(engine, model, cloud, covariance, undetermined, limited)]
    totals = [_total(engine, model, ion, covariance, components) for ion in range(len(engine.ions) - 1)]
    if summary is not None:
        for label, values in zip(("v", "b", "logn"), summary, strict=True):
            columns = (importance.MEDIAN, importance.DEVIATION, importance.LOW, importance.HIGH)
            for row in components if label != "logn" and model.clouds[metals[0], THERMAL] == 0 else components[:1]:
                if row["component"] == 0:
                    row |= {
                        label + suffix: values[column]
                        for suffix, column in zip(("", "_err", "_lo", "_hi"), columns, strict=True)
                    }
        totals[0] |= {"logn": components[0]["logn"], "logn_err": components[0]["logn_err"]}
    for ion, total in enumerate(totals):
        shifts = [np.log10(max(1 + rival.growth[ion], 0.5)) for rival in rivals]
        total["logn_err"] = np.sqrt(total["logn_err"] ** 2 + rival_variance(rivals, shifts))
        total["flags"] |= flags.SINGULAR * bool(total["logn_err"] > _MEANINGLESS_DEX)
    for row in components:
        floor = engine.narrowest if summary is None else WIDE_B[0]
        row["flags"] |= (
            flags.UNRESOLVED * (engine.is_unresolved or row["b_lo"] - 0.5 * row["b_err"] < floor) | system["flags"]
        )

    own = [row["flags"] for row in components if row["ion"] == engine.ions[0]]
    system["flags"] |= totals[0]["flags"] | (lead[0]["flags"] & flags.MISSING_PIXELS if lead else flags.NO_DATA)
    system["flags"] |= int(np.bitwise_or.reduce([0, *own])) & (
        flags.BLENDED | flags.SINGULAR
    ) | flags.MISSING_PIXELS * (len(lead) < 2)
    system["flags"] |= flags.UNRESOLVED * (
        engine.is_unresolved or bool(own) and all(bits & flags.UNRESOLVED for bits in own)
    )
    system |= {"n_components": len(metals), "n_interlopers": len(model.clouds) - len(metals)}
    system |= {"logn_total": totals[0]["logn"], "logn_total_err": totals[0]["logn_err"]}
    if engine.alpha:
        variance = covariance[ALPHA, ALPHA] + rival_variance(rivals, [rival.alpha for rival in rivals])
        system |= {"dalpha": 1e-6 * model.head[ALPHA], "dalpha_err": 1e-6 * np.sqrt(variance)}
        system["flags"] |= flags.SINGULAR * undetermined[ALPHA]
    if not len(metals):
        components = _limits_alone(engine, model) + [row | {"component": row["component"] + 1} for row in components]
        system["flags"] |= flags.NOT_DETECTED | flags.UPPER_LIMIT
    return Measurement(system, components, totals, lines, *_data_rows(engine, model, covariance))


def _fit_quality(engine: Engine, model: Model) -> Row:
    """χ² on the scale of single pixels, and the noise beside the lead ion's strongest line."""
    valid = engine.weight[: engine.pixels] > 0
    first = engine.observations[engine.line_segment[np.argmax(engine.line_opacity * (engine.line_ion == 0))]]
    squares = (
        engine.residual**2
        * np.array([(seen.noise_line / seen.noise_pixel) ** 2 for seen in engine.observations])[engine.segment_of]
    )
    pixels, absorbed = int(valid.sum()), valid & (engine.depth > IN_LINE)
    poor = False
    for chi2, dof, worst in (
        (squares.sum(), pixels - engine.last_count, _POOR_OVERALL),
        (squares[absorbed].sum(), absorbed.sum(), _POOR_IN_LINES),
    ):
        poor |= chi2 > worst * dof and chi2_sigmas(chi2, dof) > POOR_SIGMAS
    clear = first.error[(first.error > 0) & (first.flux > _THIN_DEPTH)]
    return {
        "pixels": pixels,
        "chi2": squares.sum(),
        "dof": pixels - engine.last_count,
        "snr": first.noise_line / first.noise_pixel / np.median(clear if len(clear) else first.error[first.error > 0]),
        "noise_pixel": first.noise_pixel,
        "noise_line": first.noise_line,
        "flags": flags.POOR_FIT * bool(poor) | flags.NOT_CONVERGED * (not model.converged),
    }


def _lead_widths(lead: list[Row], profiles: dict, seed: int, is_found: bool) -> Row:
    """The lead ion's widths, from its ``lead`` lines, strongest first."""
    row: Row = {
        "v": 0.0,
        "member_sigmas": [equivalent_widths.line_sigmas(profiles[line["transition"]]) for line in lead],
    }
    for line, name in zip(lead, ("ew_rest", "ew_rest_2"), strict=False):
        row |= {name: line["ew_rest"], f"{name}_err": line["ew_rest_err"]}
    if not lead or not is_found:
        return row
    if len(lead) > 1 and row["ew_rest_2"] > 0:
        ratio = row["ew_rest"] / row["ew_rest_2"]
        row |= {
            "doublet_ratio": ratio,
            "doublet_ratio_err": np.hypot(row["ew_rest_err"], ratio * row["ew_rest_2_err"]) / row["ew_rest_2"],
        }

    def best(line: Row) -> equivalent_widths.Profile:
        return min(
            profiles[line["transition"]],
            key=lambda profile: profile.error.mean() / max(np.mean(profile.error > 0), 1e-3) ** 2,
        )

    row["v"] = np.nan_to_num(equivalent_widths.velocity_quantiles(best(lead[0]), [0.5])[0])
    # Optical depths come from the strongest line that is far from black, or else from the weakest.
    thin = next((line for line in lead if best(line).flux.min() > 1 - _THIN_DEPTH), lead[-1])
    row |= {"logn_aod": thin["logn_aod"], "logn_aod_err": thin["logn_aod_err"]}
    row["dv90"], row["dv90_err"] = equivalent_widths.velocity_spread(best(thin), seed)
    return row


def _with_error(name: str, value: float, error: float, *, interval: bool = True) -> Row:
    return {name: value, f"{name}_err": error} | (
        {f"{name}_lo": value - error, f"{name}_hi": value + error} if interval else {}
    )


def _cloud_rows(
    engine: Engine, model: Model, cloud: int, covariance: np.ndarray, undetermined: np.ndarray, limited: np.ndarray
) -> list[Row]:
    """One row for each ion of a cloud: a measurement, or else an upper limit."""
    values, is_metal = model.clouds[cloud], model.is_metal[cloud]
    block = slice(
        engine.scene.head + cloud * engine.scene.stride, engine.scene.head + (cloud + 1) * engine.scene.stride
    )
    variance, unknown = covariance[block, block], undetermined[block]
    width, share, pair = values[B], values[THERMAL], variance[B : THERMAL + 1, B : THERMAL + 1]
    masses = {line.ion: line.mass for line in engine.lines}

    def propagated(name: str, value: float, slopes: list[float], interval: bool = False) -> Row:
        return _with_error(name, value, np.sqrt(max(slopes @ pair @ slopes, 0)), interval=interval)

    heat: Row = {}
    if is_metal and (engine.widths == "thermal" or variance[THERMAL, THERMAL] > 0):
        kelvin, rest = masses[engine.ions[0]] / THERMAL_KMS**2, np.sqrt(max(1 - share, 0.01))
        heat = propagated("temperature", kelvin * share * width**2, [2 * kelvin * share * width, kelvin * width**2])
        heat |= propagated("b_turb", width * np.sqrt(1 - share), [rest, -width / (2 * rest)])
    loose = engine.footprint(model.clouds[~model.is_metal]) if is_metal and not model.is_metal.all() else None
    rows = []
    for ion, name in enumerate(engine.ions):
        if (name != UNKNOWN) != is_metal:
            continue
        mass_ratio = masses[engine.ions[0]] / masses.get(name, masses[engine.ions[0]])
        b = width * np.sqrt(1 + share * (mass_ratio - 1))
        row = {"ion": name, **_with_error("v", values[V], np.sqrt(variance[V, V])), **heat}
        row |= propagated("b", b, [b / width, width**2 * (mass_ratio - 1) / (2 * b)], interval=True)
        row["b_lo"] = max(row["b_lo"], 0)
        if values[COLUMN + ion] > ABSENT:
            row |= _with_error("logn", values[COLUMN + ion], np.sqrt(variance[COLUMN + ion, COLUMN + ion]))
            row["flags"] = (
                flags.LOWER_LIMIT * limited[cloud, ion] | flags.SINGULAR * unknown[[V, B, COLUMN + ion]].any()
            )
        else:
            row["logn"] = engine.upper_limit(model, cloud, ion)
            row["flags"] = flags.NO_DATA if np.isnan(row["logn"]) else flags.UPPER_LIMIT | flags.NOT_DETECTED
        if loose is not None and (loose & engine.footprint(values[None], margin=-1.5, ion=ion)).any():
            row["flags"] |= flags.BLENDED
        rows.append(row)
    return rows


def _total(engine: Engine, model: Model, ion: int, covariance: np.ndarray, components: list[Row]) -> Row:
    """An ion's summed column. The errors of blended clouds largely cancel, so it takes the full covariance."""
    clouds, name = np.flatnonzero(model.present[:, ion]), engine.ions[ion]
    if not len(clouds):
        return {"ion": name, "logn": np.nan, "logn_err": np.nan, "flags": flags.NOT_DETECTED}
    columns, places = (
        10 ** model.clouds[clouds, COLUMN + ion],
        engine.scene.head + clouds * engine.scene.stride + COLUMN + ion,
    )
    shares = columns / columns.sum()
    bits = flags.LOWER_LIMIT * any(row["flags"] & flags.LOWER_LIMIT for row in components if row["ion"] == name)
    # Clouds with only a limit add nothing to the sum, but each may hold a third of its 3σ limit.
    limits = [row["logn"] for row in components if row["ion"] == name and row["flags"] & flags.UPPER_LIMIT]
    unseen = np.sum((10 ** np.array(limits) / (3 * np.log(10) * columns.sum())) ** 2)
    error = np.sqrt(max(shares @ covariance[np.ix_(places, places)] @ shares, 0) + unseen)
    return {"ion": name, "n_components": len(clouds), "logn": np.log10(columns.sum()), "logn_err": error, "flags": bits}


def _limits_alone(engine: Engine, model: Model) -> list[Row]:
    """Upper limits where no cloud was found, for a line about as wide as the LSF at v = 0."""
    row = np.array([0, min(max(2 * engine.sigma, 5), 30), 0, *[ABSENT] * len(engine.ions)])
    assumed = model._replace(clouds=np.vstack([row, model.clouds]))
    limits = {name: engine.upper_limit(assumed, 0, ion) for ion, name in enumerate(engine.ions[:-1])}
    return [
        {
            "ion": name,
            "component": 0,
            "logn": limit,
            "flags": flags.NOT_DETECTED | (flags.UPPER_LIMIT if limit > 0 else flags.NO_DATA),
        }
        for name, limit in limits.items()
    ]


def _data_rows(engine: Engine, model: Model, covariance: np.ndarray) -> tuple[list[Row], dict[str, np.ndarray]]:
    """The segments and their pixels, with the fitted continuum divided out and errors on the scale of single pixels."""
    (level, zero), segments = equivalent_widths.continuum_correction(engine, model), []
    for index, seen in enumerate(engine.observations):
        row = {
            "file": seen.file,
            "pixels": len(seen.flux),
            "noise_pixel": seen.noise_pixel,
            "noise_line": seen.noise_line,
        }
        for name, place in (("shift", 1 + PER_SEGMENT * index + SHIFT), ("zero", 1 + PER_SEGMENT * index + ZERO)):
            row |= _with_error(name, model.head[place], np.sqrt(covariance[place, place]), interval=False)
        segments.append(row)
    error = np.concatenate([seen.error * (seen.noise_pixel / seen.noise_line) for seen in engine.observations])
    return segments, {
        "position": engine.scene.position,
        "width": engine.scene.width,
        "flux": engine.flux[: engine.pixels] / level,
        "error": error / level * (engine.weight[: engine.pixels] > 0),
        "continuum": np.concatenate([seen.continuum for seen in engine.observations]) * level,
        "model": 1 - (1 - zero) * engine.depth,
        "resolution": np.concatenate(
            [np.broadcast_to(seen.stretch.resolution, seen.flux.shape) for seen in engine.observations]
        ),
    }
