"""The bits of a catalogue's ``flags`` column. Plain integers, so that kernels can use them."""

POOR_FIT = 1
MULTIPLE = 2
LOWER_LIMIT = 4
UPPER_LIMIT = 8
UNRESOLVED = 16
OUTSIDE_MODEL = 32
MISSING_PIXELS = 64
BLENDED = 128
NOT_DETECTED = 256
NO_DATA = 512
NOT_CONVERGED = 1024
SINGULAR = 2048
NEAR_QUASAR = 4096
FILE_LEFT_OUT = 8192
DOUBTFUL = 16384
BROAD_TROUGH = 32768
PARTLY_COVERED = 65536

MEANINGS = {
    POOR_FIT: "poor fit",
    MULTIPLE: "more than one cloud",
    LOWER_LIMIT: "lower limit",
    UPPER_LIMIT: "upper limit",
    UNRESOLVED: "unresolved",
    OUTSIDE_MODEL: "outside the model's range",
    MISSING_PIXELS: "missing pixels",
    BLENDED: "blended",
    NOT_DETECTED: "not detected",
    NO_DATA: "no data",
    NOT_CONVERGED: "not converged",
    SINGULAR: "singular covariance",
    NEAR_QUASAR: "near the quasar",
    FILE_LEFT_OUT: "data left out",
    DOUBTFUL: "doubtful",
    BROAD_TROUGH: "in a broad trough",
    PARTLY_COVERED: "partly covered",
}


def describe(flags: int) -> str:
    """The set bits in words."""
    return ", ".join(meaning for bit, meaning in MEANINGS.items() if flags & bit)
