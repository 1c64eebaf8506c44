"""Running `diffattn batch` into the folder `out`, and reading its manifest."""

import json
import warnings
from pathlib import Path

import pytest


@pytest.fixture(name="batch")
def batch_command(diffattn):
    """Returns all that it printed or warned of."""

    def run(*options, rows=None, file="a.csv", status=0):
        if rows:
            Path(file).write_text(rows, "utf-8")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            found, printed = diffattn("batch", file, "--out", "out", *options)
        assert found == status, printed
        return "\n".join([printed, *(str(each.message) for each in caught)])

    return run


def lines(name="manifest.jsonl"):
    return [json.loads(line) for line in Path("out", name).read_text().splitlines()]


def made():
    return [each["file"] for each in lines()]
