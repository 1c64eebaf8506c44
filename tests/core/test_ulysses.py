"""Two real processes on gloo, against one."""

import json
import os
import subprocess
import sys

import pytest

from tests import ROOT
from tests.core.ulysses_worker import CASES


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ulysses")
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.core.ulysses_worker", str(rank), folder / "store"],
            cwd=ROOT,
            env={**os.environ, **loopback, "CUDA_VISIBLE_DEVICES": ""},
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    try:
        outputs = [worker.communicate(timeout=400)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.mark.parametrize("name", CASES)
def test_edits_sparsity_and_maps_equal_those_on_one_device(reports, name):
    for report in reports:
        distances = dict(report[name])
        assert distances.pop("effect") > 20 * max(distances.values())
        assert len(distances) >= 5
        assert max(distances.values()) < 2e-5


def test_ring_attention_is_refused(reports):
    assert "Ulysses context parallelism only" in reports[0]["ring"]
