"""Tests on a simulated GPU. They need a process of their own: see `tests/test_simulated.py`."""

import os

IS_ON = bool(os.environ.get("DIFFATTN_SIMULATE"))
