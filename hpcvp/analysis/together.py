"""All of a sightline's absorbers, each fitted with the lines that the others put on its pixels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from hpcvp.analysis.absorber import Settings, fit_absorber, observed
from hpcvp.analysis.frame import AbsorberRows
from hpcvp.analysis.ions import ions_of, is_same_gas, other_phases
from hpcvp.analysis.neighbours import Neighbours
from hpcvp.analysis.sightline import Prepared
from hpcvp.fitting.decompose import Decomposition
from hpcvp.fitting.fit import Fit
from hpcvp.search.candidates import Absorber


def fit_together(
    prepared: Prepared, settings: Settings, is_wanted: Callable[[Absorber], bool] = lambda _: True
) -> list[tuple[Absorber, AbsorberRows]]:
    """The absorbers that were asked for, or that a search finds and their fits bear out; in order of redshift."""
    found, paths = prepared.found
    phases = other_phases(prepared, found, settings.also)
    absorbers = [*found, *phases]
    ions, shown = (
        [ions_of(prepared, each, settings.also, companions=settings.companions) for each in absorbers],
        len(absorbers),
    )
    for each in prepared.bystanders:
        taken = {ion for other, own in zip(absorbers, ions, strict=True) if is_same_gas(each, other) for ion in own}
        if each.ion not in taken:
            absorbers.append(each)
            ions.append([ion for ion in ions_of(prepared, each, (), companions=True) if ion not in taken])
    neighbours, quick = Neighbours(prepared, absorbers, ions), replace(settings, alpha=False, also=())

    def quick_fit(number: int, own: Sequence[str]) -> Fit | None:
        seen = observed(prepared, absorbers[number], own, quick, partial(neighbours.light, number))
        return None if seen is None else Decomposition(seen.data, settings.criterion).sketch()

    neighbours.settle(quick_fit)
    fitted: list[tuple[Absorber, AbsorberRows]] = []
    for number in neighbours.surest_first(list(range(len(found)))) + list(range(len(found), shown)):
        absorber, must_show = absorbers[number], bool(paths) and number < len(found)
        if is_wanted(absorber) and (number < len(found) or any(is_same_gas(absorber, other) for other, _ in fitted)):
            rows, fit = fit_absorber(
                prepared, absorber, ions[number], settings, partial(neighbours.light, number), must_show=must_show
            )
            neighbours.update(number, fit)
            fitted += [] if rows is None else [(absorber, rows)]
    return sorted(fitted, key=lambda pair: pair[0].centre)
