import sys

import pytest
import torch

from bitparity.conformance.cli.commands import run_command
from bitparity.conformance.ops.catalogue import REGISTERED
from bitparity.reference.layouts.table import LAYOUTS
from bitparity.reference.recipes.table import RECIPES


@pytest.fixture
def call(monkeypatch, capfd, tmp_path):
    """The command in this process, which saves an interpreter's start. Its workers are real."""

    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["bitparity", *map(str, arguments)])
        status = run_command()
        printed = capfd.readouterr()
        return status, printed.out + printed.err

    # A kernel's file is imported here too, and must leave nothing for later tests.
    monkeypatch.setattr(sys, "path", list(sys.path))
    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


@pytest.fixture
def own_tables():
    tables = RECIPES, LAYOUTS, REGISTERED
    before = [dict(table) for table in tables]
    yield
    for table, entries in zip(tables, before, strict=True):
        table.clear()
        table.update(entries)
