import sys

import pytest

from qfleet.cli.main import main


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command in this process. Returns its exit status, stdout and stderr."""

    def cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["qfleet", *map(str, arguments)])
        monkeypatch.setattr(sys, "path", sys.path.copy())
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code, *capsys.readouterr()

    return cli
