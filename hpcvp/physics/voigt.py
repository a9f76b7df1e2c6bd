"""The Voigt function and the two special functions around it, branch-free, on float32 lanes."""

from hpcvp.jit import inlined
from hpcvp.physics.lanes import Lanes, least, nearest, power_of_two, with_sign

#: τ(u) = OPACITY · N f λ / b · H(a, (u − v)/b), with N in cm⁻², λ in Å and velocities in km/s.
OPACITY = 1.497364e-15
#: Beyond this damping parameter the third-order series loses the promised accuracy of 1e-4 in flux.
MAX_DAMPING = 0.12
#: exp(−40) is nothing beside any flux, and stopping there keeps products clear of slow denormal numbers.
DEEPEST = 40.0


@inlined
def decay(x: Lanes) -> Lanes:
    """exp(−x) for x ≥ 0, to 2e-7. The polynomial is a least-squares fit to 2**f on Chebyshev nodes in ±½."""
    exponent = least(x, DEEPEST) * -1.4426950408889634
    whole = nearest(exponent)
    f = exponent - whole
    series = 0.693146855 + f * (0.240222373 + f * (0.0555089347 + f * (0.00967174403 + f * 0.00132186978)))
    return (1.0 + f * series) * power_of_two(whole)


@inlined
def erf(x: Lanes) -> Lanes:
    """The error function, to 4e-7 (Abramowitz & Stegun, formula 7.1.26)."""
    t = 1.0 / (1.0 + 0.3275911 * with_sign(x, 1.0))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return with_sign(1.0 - series * decay(x * x), x)


@inlined
def voigt(a: float, x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """H(a, x) = Re w(x + ia), with ∂H/∂x and ∂H/∂a.

    H is harmonic, so its series in a follows from E = exp(−s) and G = ∂H/∂a at a = 0, with s = x²:

        H = E·(1 + a²(1 − 2s)) + a·(G + ⅔a²(G + s·dG/ds)) + O(a⁴)

    G = (2/√π)(2x·Dawson(x) − 1) is a polynomial in t = 7/(s + 7), which carries the damping wings, plus E
    times a cubic in s. The coefficients are a minimax fit (Lawson's algorithm) to SciPy's Dawson function
    for x up to 3000, with errors below 3.2e-5·(|G| + E/0.08).
    """
    s = x * x
    core = least(s, DEEPEST)
    gauss = decay(core)
    t = 7.0 / (s + 7.0)
    w1, w2, w3, w4, w5, w6 = 0.0805995081, 0.0981134939, 0.110209176, 0.297091126, -0.536561993, 1.727444
    c0, c1, c2, c3 = -2.90484374, 0.701060723, 0.00316073705, 0.00491569919
    wing = t * (w1 + t * (w2 + t * (w3 + t * (w4 + t * (w5 + t * w6)))))
    wing_by_t = w1 + t * (2 * w2 + t * (3 * w3 + t * (4 * w4 + t * (5 * w5 + t * (6 * w6)))))
    g = wing + gauss * (c0 + core * (c1 + core * (c2 + core * c3)))
    cubic_by_s = (c1 - c0) + core * ((2 * c2 - c1) + core * ((3 * c3 - c2) - core * c3))
    g_by_s = gauss * cubic_by_s - wing_by_t * t * t * (1.0 / 7.0)
    second = gauss * (1.0 - 2.0 * core)
    third = g + s * g_by_s
    value = gauss + a * (g + a * (second + (2.0 / 3.0 * a) * third))
    by_s = a * (g_by_s - a * (second + 2.0 * gauss)) - gauss
    return value, 2.0 * x * by_s, g + (2.0 * a) * (second + a * third)
