"""Runs tests/simulated in a process of its own, since a device cannot be taken out of torch.

To run or debug those tests directly: DIFFATTN_SIMULATE=1 pytest tests/simulated
"""

import os
import subprocess
import sys

import pytest
from torch.utils import backend_registration

from tests import ROOT


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot have a device in Python",
)
def test_on_a_simulated_gpu():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/simulated"]
    settings = os.environ | {"DIFFATTN_SIMULATE": "1", "TRITON_INTERPRET": "0"}
    result = subprocess.run(command, cwd=ROOT, env=settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
