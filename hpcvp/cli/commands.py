"""The commands. Each is a thin call of the Python function of the same name."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Context, Option

import hpcvp

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

Doublets = Annotated[Path, Argument(help="A doublet set: an HDF5 file, or a folder of shards.")]
CataloguePath = Annotated[Path, Argument(help="A catalogue from predict or fit.")]
Out = Annotated[Path, Option(help="Where the result goes.")]
OutFolder = Annotated[Path, Argument(help="The folder to make.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing result.")]
RecipeName = Annotated[str, Option(help="default, paper, or a TOML file.")]
OwnRecipe = Annotated[str | None, Option(help="default, paper, or a TOML file. [default: the set's own]")]
Seed = Annotated[int, Option(help="The same seed gives the same arrays on any number of ranks.")]
Atomic = Annotated[Path | None, Option(help="A table of lines to add to the built-in ones.")]
Spectra = Annotated[list[Path] | None, Argument(help="Spectra: FITS or text, gzipped or not.")]
Manifest = Annotated[Path | None, Option(help="A table of spectra and their options.")]
Redshifts = Annotated[
    list[float] | None, Option(help="An absorber's redshift, to 150 km/s; repeatable. [default: search]")
]
Ions = Annotated[list[str] | None, Option(help="A lead ion; repeatable. [default: MgII, and CIV in a search]")]
Resolution = Annotated[str | None, Option(help="Resolving power: 45000, or by range, 3000-4500:41000,4500-9000:47000.")]
QuasarRedshift = Annotated[float | None, Option(help="The quasar's redshift, which bounds the search.")]
Together = Annotated[bool, Option("--together", help="The files are one sightline, to be fitted jointly.")]
WaveUnit = Annotated[str | None, Option(help="angstrom, nm or um, where the file does not say.")]
Air = Annotated[bool, Option("--air", help="The wavelengths are in air.")]
Vacuum = Annotated[bool, Option("--vacuum", help="The wavelengths are in vacuum, whatever the file says.")]
Columns = Annotated[
    str | None, Option(help="Names or numbers of the columns, as in WAVE,FLUX,ERR or WAVE,FLUX,ivar:IVAR,bad:MASK.")
]
Masks = Annotated[list[str] | None, Option(help="Observed vacuum Å to ignore, as LOW-HIGH; repeatable.")]


@app.callback(invoke_without_command=True)
def overview(
    context: Context, version: Annotated[bool, Option("--version", help="Print the version.")] = False
) -> None:
    """Fit Voigt profiles to quasar absorption lines, in one process or under mpirun or srun."""
    if context.invoked_subcommand is None:
        print(f"hpcvp {hpcvp.__version__}" if version else context.get_help())


def _report(context: Context, path: Path, *, brief: bool = False) -> None:
    if context.obj.rank == 0:
        print(f"wrote {path}" if brief else hpcvp.info(path))


def _report_failures(context: Context, path: Path) -> None:
    """Describe a result made from spectra, and end non-zero if any of them failed."""
    from hpcvp.stages.info import failures

    _report(context, path)
    if context.obj.rank == 0 and (message := failures(path)):
        typer.echo(f"hpcvp: {message}", err=True)
        raise typer.Exit(3)


@app.command()
def fit(
    context: Context,
    out: Out,
    spectra: Spectra = None,
    z: Redshifts = None,
    ion: Ions = None,
    resolution: Resolution = None,
    z_qso: QuasarRedshift = None,
    manifest: Manifest = None,
    together: Together = False,
    wave_unit: WaveUnit = None,
    air: Air = False,
    vacuum: Vacuum = False,
    columns: Columns = None,
    mask: Masks = None,
    quasars: Annotated[Path | None, Option(help="A quasar catalogue that gives each sightline its redshift.")] = None,
    method: Annotated[
        str, Option(help="posterior, or fit: least squares with Gaussian errors, for speed.")
    ] = "posterior",
    effort: Annotated[float, Option(help="Sample the posterior this many times longer.")] = 1.0,
    criterion: Annotated[str, Option(help="spic-h, spic-a, spic-b, aicc or bic.")] = "spic-h",
    start: Annotated[str, Option(help="First guesses from the network or from residuals.")] = "network",
    widths: Annotated[str, Option(help="auto, turbulent, thermal or both.")] = "auto",
    companions: Annotated[bool, Option(help="Fit the lead ion's usual companions with it.")] = True,
    also: Annotated[list[str] | None, Option(help="Another ion to measure, or all; repeatable.")] = None,
    skip_line: Annotated[list[str] | None, Option(help='A line to leave out, as "FeII 2382"; repeatable.')] = None,
    alpha: Annotated[bool, Option("--alpha", help="Measure Δα/α.")] = False,
    components: Annotated[Path | None, Option(help="Refit these clouds (a table or a fort.13) and add none.")] = None,
    inject: Annotated[int, Option(help="Doublets to inject per sightline and ion, for completeness.")] = 0,
    seed: Seed = 0,
    atomic: Atomic = None,
    overwrite: Overwrite = False,
) -> None:
    """Find the absorbers in spectra, and decompose them into clouds."""
    options = {name: value for name, value in locals().items() if name not in ("context", "spectra", "out")}
    _report_failures(context, hpcvp.fit(spectra or [], out, **options, comm=context.obj.comm))


@app.command()
def extract(
    context: Context,
    out: Out,
    spectra: Spectra = None,
    z: Redshifts = None,
    ion: Annotated[str | None, Option(help="The doublet. [default: MgII]")] = None,
    resolution: Resolution = None,
    z_qso: QuasarRedshift = None,
    manifest: Manifest = None,
    together: Together = False,
    wave_unit: WaveUnit = None,
    air: Air = False,
    vacuum: Vacuum = False,
    columns: Columns = None,
    mask: Masks = None,
    atomic: Atomic = None,
    overwrite: Overwrite = False,
) -> None:
    """Cut real absorbers out of spectra, as a doublet set for predict."""
    options = {name: value for name, value in locals().items() if name not in ("context", "spectra", "out")}
    _report_failures(context, hpcvp.extract(spectra or [], out, **options, comm=context.obj.comm))


@app.command()
def generate(
    context: Context,
    out_dir: OutFolder,
    count: Annotated[int | None, Option(help="Draws, before the detection cut. [default: the recipe's]")] = None,
    recipe: RecipeName = "default",
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Simulate doublets from a Latin hypercube."""
    _report(
        context,
        hpcvp.generate(out_dir, count=count, recipe=recipe, seed=seed, overwrite=overwrite, comm=context.obj.comm),
    )


@app.command()
def train(
    context: Context, doublets: Doublets, out: Out, recipe: OwnRecipe = None, overwrite: Overwrite = False
) -> None:
    """Train a network on simulated doublets."""
    _report(context, hpcvp.train(doublets, out, recipe=recipe, overwrite=overwrite, comm=context.obj.comm))


@app.command()
def tune(
    context: Context, doublets: Doublets, out: Out, recipe: OwnRecipe = None, overwrite: Overwrite = False
) -> None:
    """Search a grid of network shapes."""
    _report(context, hpcvp.tune(doublets, out, recipe=recipe, overwrite=overwrite, comm=context.obj.comm))


@app.command()
def predict(
    context: Context,
    doublets: Doublets,
    out: Out,
    model: Annotated[Path | None, Option(help="A folder from train. [default: the shipped model]")] = None,
    method: Annotated[str, Option(help="network, fit or posterior.")] = "posterior",
    atomic: Atomic = None,
    overwrite: Overwrite = False,
) -> None:
    """Measure and score one cloud in each doublet of a set."""
    _report(
        context,
        hpcvp.predict(
            doublets, out, model=model, method=method, atomic=atomic, overwrite=overwrite, comm=context.obj.comm
        ),
    )


@app.command()
def mock(
    context: Context,
    out_dir: OutFolder,
    count: Annotated[int, Option(help="Sightlines.")],
    recipe: RecipeName = "default",
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Simulate whole sightlines as FITS files, with their truth."""
    _report(
        context, hpcvp.mock(out_dir, count=count, recipe=recipe, seed=seed, overwrite=overwrite, comm=context.obj.comm)
    )


@app.command()
def evaluate(
    context: Context,
    catalogue: CataloguePath,
    against: Annotated[Path, Option(help="A doublet set, a mock folder, a table of z, logn and b, or a fort.26.")],
    out: Out,
    overwrite: Overwrite = False,
) -> None:
    """Compare a catalogue with the truth, or with another fitter."""
    _report(context, hpcvp.evaluate(catalogue, against, out, overwrite=overwrite, comm=context.obj.comm))


@app.command()
def plot(
    context: Context,
    catalogue: CataloguePath,
    out: Out,
    limit: Annotated[
        int | None, Option(help="The most absorbers to draw, the doubtful first. [default: 200; predict: 24]")
    ] = None,
    system: Annotated[list[int] | None, Option(help="Draw this row of the systems table; repeatable.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw data, model and residuals, with a page to browse them."""
    folder = hpcvp.plot(catalogue, out, limit=limit, systems=system, overwrite=overwrite, comm=context.obj.comm)
    _report(context, folder / "index.html", brief=True)


@app.command()
def export(
    context: Context,
    catalogue: CataloguePath,
    out: Annotated[Path, Argument(help="Ends in .csv, .ecsv, .fits or .13.")],
    table: Annotated[str, Option(help="The table for .csv and .ecsv.")] = "components",
    overwrite: Overwrite = False,
) -> None:
    """Write a catalogue as CSV, ECSV, FITS or VPFIT's fort.13."""
    if context.obj.rank == 0:
        _report(context, hpcvp.export(catalogue, out, table=table, overwrite=overwrite), brief=True)


@app.command()
def info(
    context: Context,
    path: Annotated[Path, Argument(help="Any of our files, or a spectrum.")],
    resolution: Resolution = None,
    wave_unit: WaveUnit = None,
    air: Air = False,
    vacuum: Vacuum = False,
    columns: Columns = None,
) -> None:
    """Describe one of our files, or a spectrum."""
    if context.obj.rank == 0:
        print(hpcvp.info(path, resolution=resolution, wave_unit=wave_unit, air=air, vacuum=vacuum, columns=columns))
