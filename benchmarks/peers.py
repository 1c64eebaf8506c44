"""What the kernels are timed against."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from benchmarks.measure import ON_GPU

Peer = Callable[[], Tensor]


def dense(q: Tensor, k: Tensor, v: Tensor) -> dict[str, Peer]:
    """Every dense kernel that runs here. The fastest is the baseline."""
    backends = {"flash": SDPBackend.FLASH_ATTENTION}
    if ON_GPU:
        backends["cudnn"] = SDPBackend.CUDNN_ATTENTION

    def sdpa(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v)

    def xformers() -> Tensor:
        from xformers.ops import memory_efficient_attention

        return memory_efficient_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)

    peers: dict[str, Peer] = {
        name: functools.partial(sdpa, each) for name, each in backends.items()
    }
    return working({**peers, "xformers": xformers}) if ON_GPU else peers  # it has no CPU kernel


def flex(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, block_size: tuple[int, int]
) -> dict[str, Peer]:
    """Compiled FlexAttention on the same blocks. Building its mask is not timed."""
    torch.compiler.reset()  # each shape compiles anew, and would soon reach the limit on that
    return working({"flex": flex_call(q, k, v, mask, block_size)})


def flex_call(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, block_size: tuple[int, int]) -> Peer:
    counts = mask.sum(-1, dtype=torch.int32)
    lists = mask.byte().argsort(dim=-1, descending=True, stable=True).int()
    # Whole blocks skip its mask function, which is its faster route.
    blocks = BlockMask.from_kv_blocks(
        torch.zeros_like(counts),
        lists.clone(),
        counts,
        lists,
        block_size,
        seq_lengths=(q.shape[2], k.shape[2]),
    )
    options: Any = {"BLOCK_M": block_size[0], "BLOCK_N": block_size[1]} if ON_GPU else None
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda: compiled(q, k, v, block_mask=blocks, kernel_options=options)


def working(peers: dict[str, Peer]) -> dict[str, Peer]:
    kept = {}
    for name, peer in peers.items():
        try:
            peer()
            kept[name] = peer
        except Exception as error:
            print(f"{name} does not run here: {type(error).__name__}: {str(error).strip()[:120]}")
    return kept
