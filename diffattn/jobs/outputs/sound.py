"""The sound that some models make with a video."""

import wave
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Sound(NamedTuple):
    samples: np.ndarray  # (channels, time), from -1 to 1
    rate: int  # samples a second

    def save(self, path: str | Path) -> None:
        """As a .wav file."""
        with wave.open(str(path), "wb") as file:
            file.setparams((len(self.samples), 2, self.rate, 0, "NONE", ""))
            file.writeframes((self.samples.T.clip(-1, 1) * 32767).round().astype("<i2").tobytes())
