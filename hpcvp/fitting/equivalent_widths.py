"""Equivalent widths, apparent optical depths and Δv90.

A width is that of the whole line. From the posterior, it is each model's own. From a fit, it is the model's plus the
residuals under it: the sum over the pixels, with gaps, edges, blends and far wings made good by the model.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from hpcvp import flags
from hpcvp.fitting.data import MAX_CLOUDS
from hpcvp.fitting.fit import Fit
from hpcvp.fitting.intervals import Interval
from hpcvp.fitting.posterior import Posterior
from hpcvp.fitting.verdicts import IN_LINE
from hpcvp.physics.atomic import C_KMS, PART_REACH_KMS, UNKNOWN, Transition
from hpcvp.physics.clouds import Clouds
from hpcvp.physics.detection import RED_SIGMA, apparent_optical_depth, optical_depth_quantiles
from hpcvp.physics.forward import transmission
from hpcvp.physics.scene import CONTINUUM, CONTINUUM_TERMS, PER_SEGMENT, SHIFT, ZERO, Stretch, build_scene, pack
from hpcvp.physics.voigt import OPACITY
from hpcvp.store.records import Line


class Profile(NamedTuple):
    """One line over the absorber's pixels in one segment, cleaned of all else. ``error`` is 0 where there are none."""

    velocity: np.ndarray
    width: np.ndarray
    flux: np.ndarray
    error: np.ndarray
    model: np.ndarray
    continuum_variance: float  # of the summed width, in (km/s)²
    segment: int

    @property
    def floor(self) -> np.ndarray:
        """The least flux that can be told from none."""
        return np.maximum(self.error, 1e-3)


def calibration(fit: Fit, head: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The factor on the continuum, and the zero level, at each pixel."""
    terms, x = head[1:].reshape(-1, PER_SEGMENT)[fit.data.segment_of], fit.data.scene.abscissa[: fit.data.pixels]
    return 1 + np.polynomial.polynomial.polyval(x, terms[:, CONTINUUM:].T, tensor=False), terms[:, ZERO]


def _line_profiles(fit: Fit) -> dict[Transition, list[Profile]]:
    """Each line's profile in each segment, over the velocities of the clouds, or of a narrow line at v = 0."""
    data, scene, (level, zero), metals = (
        fit.data,
        fit.data.scene,
        calibration(fit, fit.head),
        fit.clouds[fit.clouds.is_metal],
    )
    centres, halves = (
        (metals.v, data.half_widths(metals)) if len(metals) else (np.zeros(1), np.full(1, 2.3 * data.sigma + 10))
    )
    error = np.divide(1, data.weight * level * (1 - zero), out=np.zeros(data.pixels), where=data.weight > 0)
    profiles, theta = dict[Transition, list[Profile]](), fit.solution.theta
    for line, index, ion in zip(data.lines.transitions, data.lines.segment, data.lines.ion, strict=True):
        at, (_, first, stop) = 1 + PER_SEGMENT * index, data.everywhere[index]
        velocity = scene.position[first:stop] - line.position - fit.head[at + SHIFT]
        inside = (abs(velocity[:, None] - centres) < halves + 2.2 * scene.sigma[first] - 1.5 * data.sigma).any(axis=1)
        pixels = first + np.flatnonzero(inside)
        if scene.width[pixels] @ (data.weight[pixels] > 0) < halves.min():
            continue
        own = np.ones(len(pixels))
        if metals.present[:, ion].any():  # the same scene, with every other line transparent
            alone = scene.lines.copy()
            alone["opacity"] *= (alone["ion"] == ion) & (abs(alone["position"] - line.position) < PART_REACH_KMS)
            own = transmission(scene._replace(lines=alone), theta)[pixels]
        flux = own + fit.residual[pixels] * error[pixels]
        powers = (scene.width[pixels] * flux) @ np.vander(scene.abscissa[pixels], CONTINUUM_TERMS, increasing=True)
        variance = powers @ fit.covariance(slice(at + CONTINUUM, at + PER_SEGMENT)) @ powers
        profile = Profile(velocity[inside], scene.width[pixels], flux, error[pixels], own, variance, index)
        profiles.setdefault(line, []).append(profile)
    return profiles


class LineMeasurer:
    """Measures the lines of one absorber that have pixels. ``posterior`` has the ions that it has sampled."""

    def __init__(self, fit: Fit, posterior: Posterior | None) -> None:
        self._fit, self._posterior, self.profiles = fit, posterior, _line_profiles(fit)
        self._ion = {line: fit.data.ions.index(line.ion) for line in self.profiles}

    def clearest(self, line: Transition) -> Profile:
        return min(self.profiles[line], key=lambda each: each.error.mean() / ((each.error > 0).mean() + 1e-3) ** 2)

    @cached_property
    def _whole(self) -> tuple:
        """A scene that has each line alone, on unbroken pixels; their velocities; and where each line's start."""
        fit, data, stretches, velocities = self._fit, self._fit.data, [], []
        margin = (
            data.half_widths(fit.clouds[fit.clouds.is_metal]).max(initial=0) + 3 * data.scene.segments["sigma"].max()
        )
        for line in self.profiles:
            seen = data.observations[self.clearest(line).segment].stretch
            step = float(seen.width[0])
            velocities.append(np.arange(data.reach[0] - margin, data.reach[1] + margin + step, step))
            resolution = float(np.ravel(seen.resolution)[0])
            stretches.append(
                Stretch(line.position + velocities[-1], np.full(len(velocities[-1]), step), resolution, [line])
            )
        masses = [line.mass for line in data.lines.transitions if line.ion == data.ions[0]]
        scene = build_scene(stretches, [*data.ions, UNKNOWN], max_clouds=MAX_CLOUDS, lead_mass=masses[0])
        return (
            scene,
            dict(zip(self.profiles, velocities, strict=True)),
            dict(zip(self.profiles, scene.segments["first"], strict=True)),
        )

    def whole_flux(self, clouds: Clouds) -> np.ndarray:
        return transmission(self._whole[0], pack(self._whole[0], clouds.rows))

    def part(self, flux: np.ndarray, line: Transition) -> tuple[np.ndarray, np.ndarray]:
        """One line's velocities, and its pixels out of the last axis of ``whole_flux``."""
        velocity, first = self._whole[1][line], self._whole[2][line]
        return velocity, flux[..., first : first + len(velocity)]

    @cached_property
    def _fitted(self) -> np.ndarray:
        return self.whole_flux(self._fit.clouds)

    @cached_property
    def _sampled(self) -> np.ndarray:
        assert self._posterior is not None
        return np.array([self.whole_flux(self._posterior[sample].clouds) for sample in range(len(self._posterior))])

    def _area(self, flux: np.ndarray, line: Transition) -> np.ndarray:
        """In km/s. Beyond the pixels a damping wing falls as 1/v², so what is left of it is its depth times v."""
        velocity, own = self.part(flux, line)
        return (1 - own).sum(axis=-1) * (velocity[1] - velocity[0]) + (2 - own[..., 0] - own[..., -1]) * np.ptp(
            velocity
        ) / 2

    def _covering(self, heads: np.ndarray) -> np.ndarray | float:
        return 1 - heads[..., 1 + ZERO] if self._fit.prior.is_partly_covered else 1.0

    def is_sampled(self, line: Transition) -> bool:
        return self._posterior is not None and bool(self._posterior.clouds.present[:, self._ion[line]].any())

    def sampled_widths(self, line: Transition) -> np.ndarray:
        """The rest equivalent width, in Å, in each of the posterior's models."""
        assert self._posterior is not None
        return self._area(self._sampled, line) * self._covering(self._posterior.heads) * line.wavelength / C_KMS

    def row(self, line: Transition) -> Line:
        """The width and the apparent-optical-depth column, as weighted means over the files."""
        clearest, values, variances = self.clearest(line), [], []
        is_all = clearest.model[[0, -1]].min() > 1 - 0.1 * IN_LINE and self._is_whole(clearest)
        has_clouds = self._fit.clouds.present[:, self._ion[line]].any()
        whole = (
            clearest.width @ (1 - clearest.model) if is_all or not has_clouds else float(self._area(self._fitted, line))
        )
        for profile in self.profiles[line]:
            _, width, flux, error, model, continuum_variance, _ = profile
            values.append([whole + width @ (model - flux), width @ apparent_optical_depth(flux, profile.floor)])
            noises = np.array(
                [np.sum((width * error) ** 2), np.sum((width * error / np.maximum(flux, profile.floor)) ** 2)]
            )
            # The part that the model makes good is taken to be known about as well as a cloud's column: to 10%.
            unseen = max(whole - width @ ((1 - model) * (error > 0)), 0)
            variances.append(noises + continuum_variance + (0.1 * unseen) ** 2)
        weights = 1 / np.array(variances)
        (area, tau), (area_error, tau_error) = np.average(values, axis=0, weights=weights), weights.sum(axis=0) ** -0.5
        is_seen = tau > RED_SIGMA * tau_error or area > RED_SIGMA * area_error
        column = (max(tau, 1e-9) if is_seen else max(tau, 0) + RED_SIGMA * tau_error) / (
            np.sqrt(np.pi) * OPACITY * line.strength
        )
        scale = self._covering(self._fit.head) * line.wavelength / C_KMS
        found = (
            Interval.of(self.sampled_widths(line))
            if self.is_sampled(line)
            else Interval.gaussian(area * scale, area_error * scale)
        )
        is_black = any((each.flux < each.floor).any() for each in self.profiles[line])
        return Line(
            line=line.name,
            **{name: getattr(line, name) for name in ("ion", "wavelength", "f", "gamma", "mass", "q")},
            **found.named("ew_rest"),
            logn_aod=np.log10(column),
            logn_aod_err=tau_error / max(tau, 1e-9) / np.log(10) if is_seen else np.nan,
            flags=flags.LOWER_LIMIT * (is_black and is_seen)
            | flags.UPPER_LIMIT * (not is_seen)
            | flags.MISSING_PIXELS * (not any(map(self._is_whole, self.profiles[line]))),
        )

    def _is_whole(self, profile: Profile) -> bool:
        """Whether a profile has all its pixels, and runs past the outermost clouds."""
        metals = self._fit.clouds[self._fit.clouds.is_metal]
        low, high = (metals.v - metals.b).min(initial=np.inf), (metals.v + metals.b).max(initial=-np.inf)
        steps = np.diff(profile.velocity)
        has_hole = ((steps > 1.5 * profile.width[1:]) & (np.minimum(profile.model[1:], profile.model[:-1]) < 0.9)).any()
        return bool(
            profile.error.all() and profile.velocity[0] <= low and profile.velocity[-1] >= high and not has_hole
        )

    def sigmas(self, line: Transition) -> float:
        """The significance of a line's data, with its fitted shape as the matched filter."""
        signal = square = 0.0
        for each in self.profiles[line]:
            weight = np.divide(1 - each.model, each.error**2, out=np.zeros_like(each.error), where=each.error > 0)
            signal, square = signal + weight @ (1 - each.flux), square + weight @ (1 - each.model)
        return signal / np.sqrt(square) if square > 0 else 0.0

    def _filled(self, line: Transition) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The velocities, widths, flux and errors of a line's clearest pixels; or the model's, if it has a gap."""
        profile = self.clearest(line)
        if self._is_whole(profile) or not self._fit.clouds.present[:, self._ion[line]].any():
            return profile[:4]
        velocity, flux = self.part(self._fitted, line)
        return velocity, np.gradient(velocity), flux, np.median(profile.error[profile.error > 0]) * (flux < 0.99)

    def median_velocity(self, line: Transition) -> float:
        """Where the apparent optical depth reaches half its total."""
        velocity, width, flux, error = self._filled(line)
        return float(
            np.nan_to_num(
                optical_depth_quantiles(velocity, width, apparent_optical_depth(flux, np.maximum(error, 1e-3)), [0.5])[
                    0
                ]
            )
        )

    def velocity_spread(self, line: Transition, seed: int) -> Interval:
        """Δv90: over the posterior's models, or else from the pixels, with the error from redrawing their noise."""
        velocity, width, flux, error = self._filled(line)
        if self.is_sampled(line):
            velocity, drawn = self.part(self._sampled, line)
            return Interval.of(_spread(velocity, np.gradient(velocity), drawn, max(np.median(error[error > 0]), 1e-3)))
        drawn = (
            flux + np.random.default_rng(seed).standard_normal((49, len(flux))) * error * (np.arange(49) > 0)[:, None]
        )
        spreads = _spread(velocity, width, drawn, np.maximum(error, 1e-3))
        return Interval.gaussian(spreads[0], float(np.sqrt(spreads[1:].var() + width.mean() ** 2 / 24)))

    def apparent_column(self, cloud: Clouds, ion: int) -> float:
        """The log N that one cloud's weakest line would seem to have, which saturation can only lower."""
        line = min((line for line in self.profiles if self._ion[line] == ion), key=lambda line: line.strength)
        velocity, flux = self.part(self.whole_flux(cloud), line)
        tau = apparent_optical_depth(flux, np.full(len(flux), self.clearest(line).floor.max())).sum() * (
            velocity[1] - velocity[0]
        )
        return float(np.log10(max(tau, 1e-9) / (np.sqrt(np.pi) * OPACITY * line.strength)))


def _spread(velocity: np.ndarray, width: np.ndarray, flux: np.ndarray, floor: np.ndarray | float) -> np.ndarray:
    """Δv90 of each row of ``flux``."""
    tau = -np.log(np.maximum(flux, floor)) * width
    summed, rows, ends = np.cumsum(tau, axis=1), np.arange(len(flux)), []
    for share in (0.05, 0.95):
        pixel = (summed >= share * summed[:, -1:]).argmax(axis=1)
        beyond = (summed[rows, pixel] - share * summed[:, -1]) / np.maximum(tau[rows, pixel], 1e-30)
        ends.append(velocity[pixel] + (0.5 - beyond.clip(0, 1)) * width[pixel])
    return ends[1] - ends[0]
