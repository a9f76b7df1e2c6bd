import ast
import subprocess
import sys

from tests.helpers import ROOT

BASE = {"errors", "flags", "jit", "textfile", "version"}
BOTTOM = BASE | {"physics", "parallel"}
MIDDLE = {"simulate", "spectra", "network", "fitting", "store", "report"}
MAY_IMPORT = {
    **dict.fromkeys(BOTTOM, BASE),
    "recipe": BOTTOM,
    **dict.fromkeys(MIDDLE, BOTTOM | {"recipe"}),
    "stages": BOTTOM | MIDDLE | {"recipe"},
    "cli": BASE | {"stages", "parallel"},
    "__init__": {"version"},
    "__main__": {"cli"},
}
ONLY_IN = {
    "mpi4py": "parallel",
    "tensorflow": "network",
    "keras": "network",
    "horovod": "network",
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
    assert len(found) > 30 and not {(home, other) for home, other in found if other not in MAY_IMPORT[home] | {home}}


def test_each_heavy_library_has_one_home():
    assert {(name[0], home) for home, name in imports() if name[0] in ONLY_IN} == set(ONLY_IN.items())


def test_help_loads_no_numerical_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "hpcvp", "--help"], capture_output=True, text=True, check=True
    )
    assert "predict" in done.stdout and "typer" in done.stderr and "numpy" not in done.stderr
