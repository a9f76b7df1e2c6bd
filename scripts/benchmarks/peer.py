"""Time VoigtFit, the peer, from the true values. Runs in its own environment: it needs an older NumPy.

    python peer.py CASES.npz   →   one line of JSON: the seconds of each case that it could fit

CASES holds ``wavelength``, ``flux`` and ``error`` (case, segment, pixel), ``lines``, ``ions``, ``z``,
``resolution``, and ``clouds`` (case, cloud, [v, b, log N of each ion]).
"""

import contextlib
import io
import json
import sys
import time

import matplotlib
import numpy as np

matplotlib.use("Agg")
import VoigtFit  # noqa: E402

C_KMS = 299792.458


def fit(cases: dict, number: int) -> None:
    z, ions = float(cases["z"]), list(cases["ions"])
    wavelength, flux, error = (cases[name][number].ravel().astype(float) for name in ("wavelength", "flux", "error"))
    order = np.argsort(wavelength)
    data = VoigtFit.DataSet(z)
    data.verbose, data.cheb_order = False, -1
    data.add_data(wavelength[order], flux[order], C_KMS / float(cases["resolution"]), err=error[order], normalized=True)
    for line in cases["lines"]:
        data.add_line(str(line), velspan=float(cases["span"]))
    for index, ion in enumerate(ions):
        for cloud, (v, b, *columns) in enumerate(cases["clouds"][number]):
            ties = {"tie_z": f"z{cloud}_{ions[0]}", "tie_b": f"b{cloud}_{ions[0]}"} if index else {}
            data.add_component(str(ion), z + v * (1 + z) / C_KMS, b, columns[index], **ties)
    data.prepare_dataset(norm=False, mask=False, verbose=False)
    data.fit(verbose=False)


def main() -> None:
    cases, seconds = dict(np.load(sys.argv[1])), []
    with contextlib.redirect_stdout(io.StringIO()):
        for number in (0, *range(len(cases["flux"]))):  # the first is a warm-up
            started = time.perf_counter()
            with contextlib.suppress(ValueError, ArithmeticError):  # it gives up on some saturated blends
                fit(cases, number)
                seconds.append(time.perf_counter() - started)
    print(json.dumps({"version": VoigtFit.__version__.strip(), "seconds": seconds[1:]}))


if __name__ == "__main__":
    main()
