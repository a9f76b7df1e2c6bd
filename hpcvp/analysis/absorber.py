"""One absorber: the network proposes, least squares refines, the criterion decides, and rows come out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hpcvp import flags
from hpcvp.analysis import cutout
from hpcvp.analysis.expert import is_seen, starting_rows
from hpcvp.analysis.proposal import decompose
from hpcvp.analysis.sightline import Prepared
from hpcvp.errors import InputError, suggest
from hpcvp.fitting.criteria import CRITERIA, DEFAULT_CRITERION
from hpcvp.fitting.decompose import Decomposition
from hpcvp.fitting.engine import MAX_CLOUDS, Engine, Model
from hpcvp.fitting.measure import Measurement, Row, measure
from hpcvp.fitting.solver import Effort
from hpcvp.physics.atomic import C_KMS, COMPANIONS, HIGH_IONS, INTERLOPER, UNKNOWN
from hpcvp.search.candidates import Absorber
from hpcvp.search.path import NEAR_QUASAR_KMS
from hpcvp.store.listed import ListedCloud

#: A found absorber below this confidence is flagged doubtful.
SURE = 0.95
_CHOICES = {
    "criterion": CRITERIA,
    "start": ("network", "residuals"),
    "widths": ("auto", "turbulent", "thermal", "both"),
}
# A little under the 5σ and 3σ of detection, since the fitted continuum takes its share of a weak line.
_CONFIRMED_SIGMAS, _CONFIRMED_WIDTH = (4.0, 2.2), 3.5
Rows = dict[str, list[Row]]


@dataclass(frozen=True)
class Settings:
    """How absorbers are fitted. See ``fit``."""

    criterion: str = DEFAULT_CRITERION
    start: str = "network"
    widths: str = "auto"
    companions: bool = True
    alpha: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"--{name} cannot be '{getattr(self, name)}'; {suggest(getattr(self, name), choices)}")
        if self.seed < 0:
            raise InputError(f"--seed cannot be {self.seed}; give 0 or more")


def fit_absorber(
    prepared: Prepared, absorber: Absorber, settings: Settings, listed: Sequence[ListedCloud] = ()
) -> tuple[Rows, dict[str, np.ndarray]]:
    """An absorber's rows of each table, and its pixels. ``listed`` clouds are refitted, with none added or removed."""
    others = [cloud.ion for cloud in listed if cloud.ion != UNKNOWN] or COMPANIONS.get(
        absorber.ion, ()
    ) * settings.companions
    wanted = list(dict.fromkeys([absorber.ion, *others]))
    observations, offsets, left_out = prepared.observe(
        absorber, wanted, needs_q=settings.alpha, every_line=bool(listed)
    )
    covered = {line.ion for seen in observations for line in seen.stretch.lines}
    if absorber.ion not in covered:
        if settings.alpha and all(np.isnan(line.q) for line in prepared.table.ions[absorber.ion]):
            prepared.notes.append(f"--alpha needs q values, and {absorber.ion} has none; give them with --atomic")
        row = {"ion": absorber.ion, "z": math.expm1(absorber.centre / C_KMS), "flags": flags.NO_DATA}
        return {"systems": [row], "components": [row]}, {}
    ions, (low, high), margin = (
        [ion for ion in wanted if ion in covered],
        cutout.extent(absorber),
        cutout.margin_kms(prepared.whole),
    )
    widths = "both" if settings.widths == "auto" and absorber.ion in HIGH_IONS else settings.widths
    engine = Engine(observations, ions, (low - margin / 2, high + margin / 2), widths=widths, alpha=settings.alpha)
    history, rivals, free = [], [], None
    if listed:
        seen = [cloud for cloud in listed if is_seen(cloud, engine, absorber.centre)]
        prepared.refitted.update(seen)
        rows, free = starting_rows(seen, engine, absorber.centre)
        if len(rows) > MAX_CLOUDS:
            raise InputError(
                f"--components lists {len(rows)} clouds in one absorber; fit at most {MAX_CLOUDS} at a time"
            )
        model = engine.fit(Model(np.zeros(engine.scene.head), rows), Effort(300, 0.01), free=free)
    else:
        search = Decomposition(engine, settings.criterion)
        model = decompose(engine, search, settings.start)
        history, rivals = search.history, search.judge.rivals
    result = measure(engine, model, criterion=settings.criterion, seed=settings.seed, free=free, rivals=rivals)

    near = prepared.z_qso is not None and absorber.centre > C_KMS * math.log1p(prepared.z_qso) - NEAR_QUASAR_KMS
    result.system["flags"] |= (
        flags.NEAR_QUASAR * near | flags.FILE_LEFT_OUT * left_out | flags.NOT_DETECTED * (not absorber.is_detected)
    )
    is_mess = (
        absorber.confidence < 1 - 1e-9
        and result.system["flags"] & flags.POOR_FIT
        and result.system["flags"] & flags.BLENDED
    )
    result.system["flags"] |= flags.DOUBTFUL * bool(absorber.confidence < SURE or is_mess)
    return _in_observed_frame(result, absorber, offsets) | {
        "generations": [{"generation": number, **step._asdict()} for number, step in enumerate(history)]
    }, {
        "wavelength": np.exp((result.pixels["position"] + absorber.centre) / C_KMS),
        **result.pixels,
    }


def is_confirmed(system: Row) -> bool:
    """Whether the Voigt fit, with its own continuum and interlopers, still finds both members of a candidate."""
    # An unresolved line is as wide as the continuum's own errors, so its width must stand out from those too.
    if system["flags"] & flags.UNRESOLVED and not system.get("ew_rest", 0) > _CONFIRMED_WIDTH * system.get(
        "ew_rest_err", 0
    ):
        return False
    return not system["flags"] & (flags.NOT_DETECTED | flags.NO_DATA) and all(
        sigmas > least for sigmas, least in zip(system["member_sigmas"], _CONFIRMED_SIGMAS, strict=False)
    )


def _in_observed_frame(result: Measurement, absorber: Absorber, offsets: dict[int, float]) -> Rows:
    """Redshifts for velocities, and velocities about the absorber's own redshift."""
    middle: float = result.system["v"]
    for row in result.components:
        place = absorber.centre + row.get("v", middle)
        if row["ion"] == UNKNOWN:  # it has a wavelength, the z of Lyα there, and a velocity beside the nearest line
            row["wavelength"], place = math.exp(place / C_KMS), place - INTERLOPER.position
            origin = middle + min(
                (line["transition"].position for line in result.lines),
                key=lambda line: abs(line - row["v"]),
                default=row["v"],
            )
        else:
            origin = middle
        row |= {"z": math.expm1(place / C_KMS)} | {
            name: row[name] - origin for name in ("v", "v_lo", "v_hi") if name in row
        }
    for row in result.segments:
        row["offset"] = offsets[row["file"]]
    system = result.system | {
        "ion": absorber.ion,
        "z": math.expm1((absorber.centre + middle) / C_KMS),
        "confidence": absorber.confidence,
    }
    lines = [row | vars(row["transition"]) | {"line": row["transition"].name} for row in result.lines]
    return {
        "systems": [system],
        "components": result.components,
        "totals": result.totals,
        "lines": lines,
        "segments": result.segments,
    }
