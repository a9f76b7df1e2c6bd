"""Voigt-profile fitting of quasar absorption lines: a network proposes, the physics refines, SpIC decides."""

import importlib
from typing import Any

from hpcvp.version import VERSION as __version__  # noqa: F401

# Each name loads its module on first use, so that ``import hpcvp`` and ``hpcvp --help`` are instant.
_HOMES = {
    "InputError": "errors",
    "Spectrum": "spectra.spectrum",
    "aicc": "fitting.criteria",
    "bic": "fitting.criteria",
    "evaluate": "stages.evaluate",
    "export": "stages.export",
    "extract": "stages.extract",
    "fit": "stages.fit",
    "fit_spectrum": "stages.fit",
    "generate": "stages.generate",
    "info": "stages.info",
    "mock": "stages.mock",
    "model_flux": "physics.profile",
    "plot": "stages.plot",
    "predict": "stages.predict",
    "read_spectrum": "spectra.read",
    "spic": "fitting.criteria",
    "spic_penalty": "fitting.criteria",
    "train": "stages.train",
    "tune": "stages.tune",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hpcvp' has no attribute '{name}'")
    return getattr(importlib.import_module(f"hpcvp.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
