"""How well measured values agree with reference ones."""

from typing import Any, NamedTuple

import numpy as np

LABELS = {"v": "v (km/s)", "logn": "log N", "b": "b (km/s)"}
#: A survey's completeness is quoted for absorbers whose weaker member is above this many σ.
STRONG_SIGMAS = 6.0


class Paired(NamedTuple):
    """Catalogue ``rows`` with v, logn and b and their intervals, and the ``reference`` value of each label for them."""

    rows: np.ndarray
    reference: dict[str, np.ndarray]


class PixelFits(NamedTuple):
    """For our models and for the reference's: χ² per pixel of each absorber, and (model − flux)/σ in absorbed
    pixels.
    """

    chi2: tuple[np.ndarray, np.ndarray]
    residuals: tuple[np.ndarray, np.ndarray]


def ks_test(one: np.ndarray, other: np.ndarray) -> dict[str, float]:
    from scipy.stats import ks_2samp

    result = ks_2samp(one, other, method="asymp") if min(len(one), len(other)) > 1 else (np.nan, np.nan)
    return {"statistic": float(result[0]), "p": float(result[1])}


def label_metrics(paired: Paired, label: str) -> dict[str, Any]:
    """R² is the usual one, against the variance of the reference."""
    found, true = paired.rows[label], paired.reference[label]
    miss, low, high = found - true, paired.rows[f"{label}_lo"], paired.rows[f"{label}_hi"]
    has_interval = np.isfinite(low)
    return {
        "r2": 1 - np.mean(miss**2) / true.var() if true.var() > 0 else np.nan,
        "rms": np.sqrt(np.mean(miss**2)),
        "median_error": np.median(abs(miss)),
        "bias": miss.mean(),
        "median_bias": np.median(miss),
        "coverage": np.mean(((low <= true) & (true <= high))[has_interval]) if has_interval.any() else np.nan,
        "ks": ks_test(found, true),
    }


def pixel_metrics(fits: PixelFits) -> dict[str, Any]:
    def described(pair: tuple[np.ndarray, np.ndarray]) -> dict[str, Any]:
        summaries = [
            {"mean": values.mean(), "median": np.median(values), "std": values.std()} if len(values) else {}
            for values in pair
        ]
        return {"catalogue": summaries[0], "reference": summaries[1], "ks": ks_test(*pair)}

    return {"chi2_per_pixel": described(fits.chi2), "normalised_residuals": described(fits.residuals)}


def binned_shares(values: np.ndarray, hits: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The share of ``hits`` in each bin of ``values`` (NaN in an empty one), and the number in it."""
    counts = np.histogram(values, edges)[0]
    return np.divide(
        np.histogram(values[hits], edges)[0], counts, out=np.full(len(counts), np.nan), where=counts > 0
    ), counts


def plain(value: Any) -> Any:
    """Nested metrics as JSON can hold them: NaN becomes null."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not np.isfinite(value) else value
