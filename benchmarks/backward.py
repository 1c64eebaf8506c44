"""A forward and a backward pass of piecewise attention at its defaults, beside dense attention."""

import functools
import time
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import DEVICE, DTYPE, ON_GPU, Work, extra_bytes, race, table
from benchmarks.peers import Peer
from diffattn.kernels import piecewise_attention

SEEDS = {"tune": 1, "report": 2}
SHAPES = [(16_384, 2, 64), (16_384, 2, 128), (32_768, 1, 64)]  # tokens, heads, d


@torch.enable_grad()
def run(split: str) -> None:
    """On a CPU it counts one thread's processor time, which other programs hardly change."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        table("Forward and backward", _rows(SEEDS[split]))
    finally:
        torch.set_num_threads(threads)


def _rows(seed: int) -> Iterator[dict[str, str]]:
    for tokens, heads, dim in SHAPES:
        torch.manual_seed(seed)
        tensors = torch.randn(4, 1, tokens, heads, dim, device=DEVICE, dtype=DTYPE)
        *qkv, d_out = (x.transpose(1, 2).requires_grad_() for x in tensors)
        dense = functools.partial(F.scaled_dot_product_attention, qkv[0], qkv[1], qkv[2])
        sparse = functools.partial(piecewise_attention, qkv[0], qkv[1], qkv[2])
        passes: dict[str, Work] = {
            "dense": functools.partial(_both_passes, dense, qkv, d_out),
            "piecewise": functools.partial(_both_passes, sparse, qkv, d_out),
        }
        seconds = race(passes, 3, time.perf_counter if ON_GPU else time.process_time)
        yield {
            "tokens × heads × d": f"{tokens:,} × {heads} × {dim}",
            **{name: f"{1000 * each:,.0f} ms" for name, each in seconds.items()},
            "speed": f"{seconds['dense'] / seconds['piecewise']:.2f}×",
            **{f"{n} memory": f"{extra_bytes(x) / 2**20:,.0f} MiB" for n, x in passes.items()},
            "N × N": f"{heads * tokens**2 * d_out.itemsize / 2**20:,.0f} MiB",
        }


def _both_passes(attend: Peer, qkv: list[Tensor], d_out: Tensor) -> None:
    torch.autograd.grad(attend(), qkv, d_out)
