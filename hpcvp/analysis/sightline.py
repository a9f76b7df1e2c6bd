"""One sightline made ready: its files normalised and aligned, and its absorbers found."""

import functools
from collections.abc import Sequence

import numpy as np

from hpcvp.analysis import align, cutout
from hpcvp.errors import InputError
from hpcvp.physics.atomic import C_KMS, AtomicTable
from hpcvp.physics.scene import Observation
from hpcvp.search.candidates import SURE, Absorber, Search
from hpcvp.search.features import Features
from hpcvp.search.path import forest_redshift
from hpcvp.spectra.normalise import Normalised, normalise
from hpcvp.spectra.sources import Sightline
from hpcvp.spectra.spectrum import Spectrum
from hpcvp.store.listed import ListedCloud

SEARCHED_IONS = ("MgII", "CIV")
_GALACTIC_IONS = ("CaII", "NaI")
_AIR_KMS = 83.0


class Prepared:
    """``files`` are the usable ones, by their number in the input, and ``whole`` is their sum.

    A file of several ``orders`` is their sum too, but is fitted on each order's own pixels. ``notes`` are for the
    user, and ``refitted`` gathers the listed clouds that some absorber's pixels have shown.
    """

    def __init__(self, sightline: Sightline, spectra: Sequence[Spectrum], table: AtomicTable) -> None:
        self.sightline, self.table, self.notes, self.refitted = sightline, table, list[str](), set[ListedCloud]()
        self.z_qso = next(
            (z for z in (sightline.z_qso, *(spectrum.z_qso for spectrum in spectra)) if z is not None), None
        )
        joint = [number for number, spectrum in enumerate(spectra) if not spectrum.uncorrected_frame] or [0]
        for number in sorted(set(range(len(spectra))) - set(joint)):
            self.notes.append(
                f"{spectra[number].name}: left out, being {spectra[number].uncorrected_frame} with no "
                "correction; give its velocity_offset in a manifest"
            )
        self.has_left_out = len(joint) < len(spectra)
        self.orders = {number: self._normalised(spectra[number]) for number in joint}
        self.files = {number: Features(align.combine_all(orders)) for number, orders in self.orders.items()}
        self.offsets, self.whole, self._aligned = dict.fromkeys(joint, 0.0), self.files[joint[0]], {joint[0]}
        for number in joint[1:]:
            offset = align.overlap_offset(self.whole, self.files[number])
            if offset is not None:
                self._aligned.add(number)
                self.files[number], self.offsets[number] = self._moved(self.files[number], offset), offset
            self.whole = Features(align.combine(self.whole.spectrum, self.files[number].spectrum))

    def _normalised(self, spectrum: Spectrum) -> list[Normalised]:
        orders, faults = [], []
        for order in spectrum.orders or [spectrum]:
            try:
                orders.append(normalise(order))
            except InputError as error:
                faults.append((error, f"{order.wavelength[0]:.0f}-{order.wavelength[-1]:.0f}"))
        if not orders:
            raise faults[0][0]
        if faults:
            self.notes.append(f"orders at {', '.join(where for _, where in faults[:6])} Å left out; {faults[0][0]}")
        return orders

    def _moved(self, features: Features, offset: float) -> Features:
        if not offset:
            return features
        hint = "; one of the files is probably in air" if abs(abs(offset) - _AIR_KMS) < 5 else ""
        self.notes.append(f"{features.spectrum.name}: moved by {offset:+.0f} km/s to match the first file{hint}")
        return Features(features.spectrum.shifted(offset))

    @functools.cached_property
    def z_forest(self) -> float | None:
        """The redshift at which the Lyα forest ends: the quasar's, or else what the spectrum shows."""
        return forest_redshift(self.whole) if self.z_qso is None else self.z_qso

    @functools.cached_property
    def search(self) -> Search:
        return Search(self.whole, self.table, self.z_qso, self.z_forest)

    @functools.cached_property
    def _searched(self) -> tuple[list[Absorber], dict[str, np.ndarray]]:
        """Every absorber of any ion that a blind search finds: in the sum of the files, or in one of them alone."""
        ions = () if self.sightline.redshifts else self.sightline.ions or SEARCHED_IONS
        absorbers, paths = self.search.blind(ions)
        for features in self.files.values() if len(self.files) > 1 and ions else ():
            for each in Search(features, self.table, self.z_qso, self.z_forest).blind(ions)[0]:
                absorbers += (
                    [] if any(other.ion == each.ion and _overlap(other, each) for other in absorbers) else [each]
                )
        return absorbers, paths

    @functools.cached_property
    def bystanders(self) -> list[Absorber]:
        """Absorbers that may not be wanted but have lines all the same, the Milky Way among them."""
        galactic = (self.search.at(0.0, ion) for ion in _GALACTIC_IONS)
        return [each for each in self._searched[0] if each.confidence > SURE] + [
            each for each in galactic if each is not None and each.is_detected
        ]

    @functools.cached_property
    def found(self) -> tuple[list[Absorber], dict[str, np.ndarray]]:
        """The absorbers in order of redshift, and the path that a blind search covered for each ion."""
        if not self.sightline.redshifts:
            absorbers, paths = self._searched
            return sorted((each for each in absorbers if each.ion in paths), key=lambda each: each.centre), paths
        absorbers, uncovered = [], []
        for z, ion in self.sightline.redshifts:
            absorber = self.search.at(z, ion)
            if absorber is None:
                wavelength = self.table.ions[ion][0].wavelength * (1 + z)
                uncovered.append(f"no data for {ion} at z = {z:g} ({wavelength:.0f} Å)")
                absorber = Absorber(ion, np.empty((0, 2)), np.nan, C_KMS * np.log1p(z), False)
            if not any(other.ion == ion and _overlap(other, absorber) for other in absorbers):
                absorbers.append(absorber)
        if len(uncovered) == len(self.sightline.redshifts):
            low, high = np.exp(self.whole.position[self.whole.covered][[0, -1]] / C_KMS)
            raise InputError(
                f"{self.sightline.source}: covers {low:.0f} to {high:.0f} Å, with "
                f"{uncovered[0]}; check --z, --ion and --wave-unit"
            )
        self.notes += uncovered
        return sorted(absorbers, key=lambda absorber: absorber.centre), {}

    def observe(
        self,
        absorber: Absorber,
        ions: Sequence[str],
        table: AtomicTable,
        needed: Sequence[str],
        light: cutout.Light | None,
        *,
        every_line: bool,
    ) -> tuple[list[Observation], dict[int, float], bool]:
        """The absorber's pixels from every sound file, the offset given to each file, and whether any was left out.

        The first file that shows the lead ion sets the velocity scale. See ``cutout`` for the other arguments.
        """
        lines = {
            number: cutout.covered_lines(
                features, absorber, ions, table, self.z_forest, needed=needed, every_line=every_line
            )
            for number, features in self.files.items()
        }
        order = sorted(
            (number for number in lines if lines[number]), key=lambda number: lines[number][0].ion != absorber.ion
        )
        observations: list[Observation] = []
        offsets, left_out, templates = dict(self.offsets), self.has_left_out, list[tuple[Features, float]]()
        for number in order if order and lines[order[0]][0].ion == absorber.ion else ():
            features, place = self.files[number], lines[number][0].position + absorber.centre
            if templates and not {number, order[0]} <= self._aligned:
                offset = align.absorber_offset(
                    templates,
                    features,
                    [line.position + absorber.centre for line in lines[number] if line.ion == lines[number][0].ion],
                    *cutout.extent(absorber),
                )
                if np.isnan(offset):
                    self.notes.append(
                        f"{features.spectrum.name}: left out, as no one shift aligns "
                        "it with the others; check its wavelengths"
                    )
                    left_out = True
                    continue
                features, offsets[number] = self._moved(features, offset), offsets[number] + offset
            templates.append((features, place))
            orders = [order.shifted(offsets[number]) for order in self.orders[number]]
            observations += cutout.cut_out(
                orders if len(orders) > 1 else [features.spectrum],
                features,
                absorber,
                lines[number],
                ions,
                table,
                number,
                cutout.margin_kms(self.whole),
                light,
            )
        return observations, offsets, left_out


def _overlap(one: Absorber, other: Absorber) -> bool:
    if not len(one.ranges) or not len(other.ranges):
        return one.centre == other.centre
    return one.ranges.min() < other.ranges.max() and other.ranges.min() < one.ranges.max()
