"""Running the `diffattn` command inside the test's process."""

import os
import sys
import traceback

import numpy as np
import pytest
from PIL import Image

from diffattn import cli

forks = pytest.mark.skipif(sys.platform != "linux", reason="runs a forked copy of the test")


def status_of(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["diffattn", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
    return stop.value.code


def forked(prepare, *arguments):
    """Start the command in a copy of this process. Returns a function that waits for its status."""
    if not (pid := os.fork()):
        status = 70
        try:
            prepare()
            status = status_of(*arguments)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(status)
    return lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def in_a_fork(prepare, *arguments):
    return forked(prepare, *arguments)()


@pytest.fixture(name="diffattn")
def command(tmp_path, monkeypatch, capsys):
    """Run the command in an empty folder. Returns its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (status_of(*arguments), "".join(capsys.readouterr()))


def pixels(path):
    with Image.open(path) as picture:
        return np.asarray(picture)


def largest_difference(a, b):
    return np.abs(pixels(a).astype(int) - pixels(b)).max()
