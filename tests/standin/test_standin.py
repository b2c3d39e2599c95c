"""Runs each file of checks in a process of its own."""

import re
from pathlib import Path

import pytest

from tests.helpers import ROOT, finish, start


@pytest.mark.parametrize("checks", sorted(Path(__file__).parent.glob("check_*.py")), ids=lambda path: path.stem)
def test_on_the_standin(checks, request, tmp_path):
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'checks'}"]
    options += ["--full"] if request.config.getoption("--full") else ["-m", "not slow"]
    output = finish(start("-m", "pytest", checks, *options, cwd=ROOT), timeout=1800)
    assert re.search(r"^\d+ passed", output, re.MULTILINE)
    assert "skipped" not in output
