"""Running the command, and making small inputs without hpcvp's own simulators."""

import subprocess
from pathlib import Path

import h5py
import numpy as np

from hpcvp.physics.atomic import atomic_table
from tests.reference import C, exact_flux

ROOT = Path(__file__).parents[1]
LINES = atomic_table().ions
VELOCITY = (np.arange(226) - 112.5) * C / 135000


def command(*arguments, ranks=None):
    return [*(("mpiexec", "-n", str(ranks)) if ranks else ()), "hpcvp", *map(str, arguments)]


def run(*arguments, ranks=None, status=0, **options):
    done = subprocess.run(command(*arguments, ranks=ranks), capture_output=True, text=True, timeout=280, **options)
    assert done.returncode == status, done.stderr
    return done


def refusal(*arguments, **options):
    """The one line with which the command fails."""
    (line,) = [line for line in run(*arguments, status=1, **options).stderr.splitlines() if "compiling" not in line]
    return line


def table(path, name="components"):
    with h5py.File(path) as file:
        return file[name][:]


def contents(path):
    """The bytes of every dataset in a file, or in a folder of them."""
    found = {}
    for name in sorted(path.glob("*.h5")) if path.is_dir() else [path]:
        with h5py.File(name) as file:
            items = []
            file.visit(items.append)
            found |= {
                (name.name if path.is_dir() else "", item): file[item][:].tobytes()
                for item in items
                if isinstance(file[item], h5py.Dataset)
            }
    assert found
    return found


def write_set(path, flux, error, velocity=VELOCITY, attrs=None, **more):
    """A doublet set as a user would write it."""
    with h5py.File(path, "w") as file:
        file.attrs.update({"ion": "MgII", "resolution": 45000} if attrs is None else attrs)
        for name, values in {"flux": flux, "error": error, "velocity": velocity, **more}.items():
            file[name] = values
    return path


def doublet(clouds, snr=50, seed=0, ion="MgII", resolution=45000, velocity=VELOCITY):
    """Flux and error, (2, pixels), for clouds of (v, log N, b)."""
    pair = atomic_table().doublet(ion)
    flux = np.array(
        [exact_flux(line.position + velocity, np.gradient(velocity), resolution, pair, clouds) for line in pair]
    )
    return flux + np.random.default_rng(seed).standard_normal(flux.shape) / snr, np.full(flux.shape, 1 / snr)


def spectrum(clouds, z=1.0, snr=50, seed=0, span=(5560, 5640), resolution=45000, pixel=2.2, interlopers=()):
    """Wavelength, flux and error, for ``clouds`` of (v, log N, b) by ion and ``interlopers`` of (Å, depth, σ km/s)."""
    wavelength = np.exp(np.arange(*np.log(span), pixel / C))
    position, flux = C * np.log(wavelength / (1 + z)), np.ones(len(wavelength))
    for ion, own in clouds.items():
        for line in LINES[ion]:
            near = abs(position - line.position) < 900 + 3 * pixel
            if near.sum() > 2:
                flux[near] *= exact_flux(position[near], pixel, resolution, line.resolved(resolution), own)
    for place, depth, sigma in interlopers:
        flux *= 1 - depth * np.exp(-0.5 * np.minimum((C * np.log(wavelength / place) / sigma) ** 2, 200))
    return wavelength, flux + np.random.default_rng(seed).standard_normal(len(flux)) / snr, np.full(len(flux), 1 / snr)


def save(path, arrays):
    np.savetxt(path, np.transpose(arrays), fmt="%.9g")
    return path
