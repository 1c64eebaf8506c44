"""What an attention layer's call costs where no edit is active: python -m benchmarks.overhead."""

import statistics
import time
from typing import Any

import torch
from diffusers.models.attention_processor import Attention

import diffattn
from benchmarks.measure import machine, table

CALLS, ROUNDS = 200, 41


class Repeating(torch.nn.Module):
    """Calls one attention layer many times, and keeps the processor time of the calls alone."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attn, self.seconds = Attention(width, heads=4, dim_head=width // 4), 0.0

    def forward(self, x: torch.Tensor) -> None:
        start = time.process_time()
        for _ in range(CALLS):
            self.attn(x)
        self.seconds = (time.process_time() - start) / CALLS


@torch.no_grad()
def _row(tokens: int, width: int) -> dict[str, Any]:
    model, x, pairs = Repeating(width), torch.randn(1, tokens, width), []
    for _ in range(ROUNDS):
        model(x)
        stock = model.seconds
        with diffattn.attach(model, diffattn.EntropyScale(during=(0.5, 1))) as run:
            run.set_step(0, 2)
            model(x)
        pairs.append((stock, model.seconds))
    return {
        "tokens": str(tokens),
        "stock call": f"{1e6 * statistics.median(a for a, _ in pairs):.0f} µs",
        "added": f"{1e6 * statistics.median(b - a for a, b in pairs):.1f} µs",
        "ratio": f"{statistics.median(b / a for a, b in pairs):.3f}",
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    table(f"No active edit; {machine()}", [_row(16, 32), _row(256, 64)])
