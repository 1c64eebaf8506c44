"""A score for `diffattn evaluate --score`. Load a model of your own at the top of such a file."""

import numpy as np


def score(frames, prompt):
    """Return the spread of the frames' brightness, from 0 to 0.5."""
    return np.std([np.asarray(frame.convert("L")) for frame in frames]) / 255
