import sys

import pytest

from bitparity.conformance import cli


@pytest.fixture
def call(monkeypatch, capfd, tmp_path):
    """The command in this process, for what ends before any worker starts."""

    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["bitparity", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        printed = capfd.readouterr()
        return ended.value.code, printed.out + printed.err

    return run
