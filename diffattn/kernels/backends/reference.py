"""Masked attention in float64, with the whole attention matrix. Slow, for checking only.

Nothing here is shared with the fast code.
"""

import math

from torch import Tensor


def attention(
    q: Tensor, k: Tensor, v: Tensor, allowed: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Return the output and log-sum-exp of softmax attention over the `allowed` pairs."""
    logits = (scale * q.double() @ k.double().mT).masked_fill(~allowed, -math.inf)
    return logits.softmax(-1).nan_to_num() @ v.double(), logits.logsumexp(-1)
