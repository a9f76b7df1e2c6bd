import ast
import subprocess
import sys

import hpcvp
from tests.helpers import ROOT

# Each may import only those after it.
LAYERS = [
    "__main__",
    "cli",
    "__init__",
    "stages",
    "analysis",
    "training",
    "search",
    "fitting",
    "network",
    "simulate",
    "spectra",
    "store",
    "report",
    "recipe",
    "physics",
    "parallel",
    "jit",
    "textfile",
    "flags",
    "errors",
    "version",
]
ONLY_IN = {
    "mpi4py": "parallel",
    "tensorflow": "training",
    "keras": "training",
    "horovod": "training",
    "h5py": "store",
    "typer": "cli",
}


def imports():
    for path in (ROOT / "hpcvp").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (
                    (path.relative_to(ROOT / "hpcvp").with_suffix("").parts[0], (prefix + name.name).split("."))
                    for name in node.names
                )


def test_imports_point_one_way():
    found = {(home, name[1]) for home, name in imports() if name[0] == "hpcvp" and name[1:]}
    assert len(found) > 30 and not {(home, other) for home, other in found if LAYERS.index(other) < LAYERS.index(home)}


def test_a_stage_is_a_command_and_fitting_opens_no_file():
    assert {path.stem for path in (ROOT / "hpcvp/stages").glob("[a-z]*.py")} <= set(hpcvp.__all__)
    assert not [name for home, name in imports() if home == "fitting" and name[0] in ("pathlib", "os", "io")]


def test_each_heavy_library_has_one_home():
    assert {(name[0], home) for home, name in imports() if name[0] in ONLY_IN} == set(ONLY_IN.items())


def test_help_loads_no_numerical_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "hpcvp", "--help"], capture_output=True, text=True, check=True
    )
    assert "predict" in done.stdout and "typer" in done.stderr and "numpy" not in done.stderr
