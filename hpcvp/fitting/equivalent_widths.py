"""What needs no Voigt model: equivalent widths, apparent optical depths and Δv90.

The model serves only to take out the continuum's correction, other lines that fall on the same pixels, and
missing pixels, and to say where the absorber ends.
"""

from typing import Any, NamedTuple

import numpy as np

from hpcvp import flags
from hpcvp.fitting.engine import Engine, Model
from hpcvp.physics.atomic import C_KMS, Transition
from hpcvp.physics.detection import apparent_optical_depth, optical_depth_quantiles
from hpcvp.physics.forward import transmission
from hpcvp.physics.scene import ABSENT, COLUMN, CONTINUUM, CONTINUUM_TERMS, PER_SEGMENT, SHIFT, ZERO, V
from hpcvp.physics.voigt import OPACITY

_REDRAWS = 48


class Profile(NamedTuple):
    """One line over the absorber's pixels, cleaned of all else. ``error`` is 0 where the model fills in."""

    velocity: np.ndarray
    width: np.ndarray
    flux: np.ndarray
    error: np.ndarray
    model: np.ndarray
    continuum_variance: float  # of the summed width, in (km/s)²


def continuum_correction(engine: Engine, model: Model) -> tuple[np.ndarray, np.ndarray]:
    """The fitted factor on the continuum, and the zero level, at each pixel."""
    terms = model.head[1:].reshape(-1, PER_SEGMENT)[engine.segment_of]
    return 1 + np.polynomial.polynomial.polyval(
        engine.scene.abscissa[: engine.pixels], terms[:, CONTINUUM:].T, tensor=False
    ), terms[:, ZERO]


def line_profiles(
    engine: Engine, model: Model, covariance: np.ndarray, centres: np.ndarray, halves: np.ndarray
) -> dict[Transition, list[Profile]]:
    """Each line's profile in each file, over the velocities within ``halves`` of ``centres``."""
    scene, (level, zero) = engine.scene, continuum_correction(engine, model)
    weight = engine.weight[: engine.pixels].astype(float)
    error = np.divide(1, weight * level * (1 - zero), out=np.zeros_like(weight), where=weight > 0)
    profiles: dict[Transition, list[Profile]] = {}
    for line, index, ion in zip(engine.lines, engine.line_segment, engine.line_ion, strict=True):
        at, (_, first, stop) = 1 + PER_SEGMENT * index, engine.everywhere[index]
        velocity = scene.position[first:stop] - line.position - model.head[at + SHIFT]
        inside = (abs(velocity[:, None] - centres) < halves).any(axis=1)
        pixels = first + np.flatnonzero(inside)
        if scene.width[pixels][weight[pixels] > 0].sum() < halves.max():
            continue
        # The line alone: the same scene, with every other line transparent.
        alone = scene.lines.copy()
        alone["opacity"] *= (alone["ion"] == ion) & (abs(alone["position"] - line.position) < 30)
        own = (
            transmission(scene._replace(lines=alone), model.theta)[pixels]
            if (model.clouds[:, COLUMN + ion] > ABSENT).any()
            else np.ones(len(pixels))
        )
        flux = own + engine.residual[pixels] * error[pixels]
        powers = (scene.width[pixels] * flux) @ np.vander(scene.abscissa[pixels], CONTINUUM_TERMS, increasing=True)
        terms = slice(at + CONTINUUM, at + PER_SEGMENT)
        profile = Profile(
            velocity[inside], scene.width[pixels], flux, error[pixels], own, powers @ covariance[terms, terms] @ powers
        )
        profiles.setdefault(line, []).append(profile)
    return profiles


def measure_line(line: Transition, profiles: list[Profile]) -> dict[str, Any]:
    """The rest equivalent width and the apparent-optical-depth column, as weighted means over the files."""
    values, variances, black, missing = [], [], False, False
    for _, width, flux, error, _, continuum_variance in profiles:
        floor = np.maximum(error, 1e-3)
        values.append([width @ (1 - flux), width @ apparent_optical_depth(flux, floor)])
        variances.append(
            np.array([np.sum((width * error) ** 2), np.sum((width * error / np.maximum(flux, floor)) ** 2)])
            + continuum_variance
        )
        black, missing = black or bool((flux < floor).any()), missing or not error.all()
    weights = 1 / np.array(variances)
    (area, tau), (area_error, tau_error) = (
        (weights * values).sum(axis=0) / weights.sum(axis=0),
        weights.sum(axis=0) ** -0.5,
    )
    is_seen, angstroms = tau > 3 * tau_error or area > 3 * area_error, line.wavelength / C_KMS
    column = (max(tau, 1e-9) if is_seen else max(tau, 0) + 3 * tau_error) / (np.sqrt(np.pi) * OPACITY * line.strength)
    return {
        "ew_rest": area * angstroms,
        "ew_rest_err": area_error * angstroms,
        "logn_aod": np.log10(column),
        "logn_aod_err": tau_error / max(tau, 1e-9) / np.log(10) if is_seen else np.nan,
        "flags": flags.LOWER_LIMIT * (black and is_seen)
        | flags.UPPER_LIMIT * (not is_seen)
        | flags.MISSING_PIXELS * missing,
    }


def line_sigmas(profiles: list[Profile]) -> float:
    """The significance of a line's data, with its fitted shape as the matched filter."""
    signal = square = 0.0
    for profile in profiles:
        weight = np.divide(
            1 - profile.model, profile.error**2, out=np.zeros_like(profile.error), where=profile.error > 0
        )
        signal, square = signal + weight @ (1 - profile.flux), square + weight @ (1 - profile.model)
    return signal / np.sqrt(square) if square > 0 else 0.0


def velocity_quantiles(profile: Profile, shares: list[float]) -> np.ndarray:
    """The velocities below which these shares of the apparent optical depth lie."""
    tau = apparent_optical_depth(profile.flux, np.maximum(profile.error, 1e-3))
    return optical_depth_quantiles(profile.velocity, profile.width, tau, shares)


def velocity_spread(profile: Profile, seed: int) -> tuple[float, float]:
    """Δv90, and its error from redrawing the noise."""
    noise = np.random.default_rng(seed).standard_normal((_REDRAWS, len(profile.flux))) * profile.error
    summed = np.cumsum(
        apparent_optical_depth(profile.flux + noise, np.maximum(profile.error, 1e-3)) * profile.width, axis=1
    )
    ends = [profile.velocity[(summed >= share * summed[:, -1:]).argmax(axis=1)] for share in (0.05, 0.95)]
    low, high = velocity_quantiles(profile, [0.05, 0.95])
    return high - low, float(np.sqrt(np.var(ends[1] - ends[0]) + profile.width.mean() ** 2 / 24))


def cloud_extents(engine: Engine, model: Model) -> tuple[np.ndarray, np.ndarray]:
    """The centres and half widths over which lines are summed: the metal clouds', or a narrow line's at v = 0."""
    clouds = model.clouds[model.is_metal]
    if not len(clouds):
        return np.zeros(1), np.full(1, 3 * engine.sigma + 10)
    return clouds[:, V], engine.half_widths(clouds) + 0.7 * engine.sigma
