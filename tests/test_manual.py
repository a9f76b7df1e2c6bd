"""The manual's examples run as they are printed, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL)


# The README's own commands install the package and run these tests.
@pytest.mark.parametrize("page", [page for page in PAGES[1:] if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    for language, code in examples(page):
        shell = ["bash", "-euc"] if language == "sh" else [sys.executable, "-c"]
        done = subprocess.run([*shell, code], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0 and done.stdout and "Warning" not in done.stderr, done.stderr


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#]+)", page.read_text())]
    assert len(links) > 20 and not [(page.name, link) for page, link in links if not (page.parent / link).exists()]
