import itertools
import math
import os
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from benchmarks import reference
from diffattn.kernels import piecewise_attention
from diffattn.kernels.checks import DTYPES
from diffattn.kernels.planning.blocks import tile_order, tile_shape
from tests.kernels.conftest import assert_matches, random_qkv


def expected(q, k, v, query_blocks, key_blocks, density, variant="pisa", key_mask=None):
    """Blocks are lists of tokens, or a function from (row, head) to them. Density can vary too."""
    results = []
    for b, h in itertools.product(*map(range, q.shape[:2])):
        hidden = [] if key_mask is None else (~key_mask[b]).nonzero().flatten().tolist()
        blocks = (each(b, h) if callable(each) else each for each in (query_blocks, key_blocks))
        own = float(density[b, h]) if isinstance(density, torch.Tensor) else density
        queries, keys = blocks
        keys = [[n for n in block if n not in hidden] for block in keys]
        qkv = (q[b, h], k[b, h], v[b, h])
        head = reference.Head(qkv, (queries, keys), q.shape[3] ** -0.5, variant)
        results.append(head.attend(own, hidden))
    return [torch.stack(part).unflatten(0, q.shape[:2]) for part in zip(*results, strict=True)]


@pytest.mark.parametrize("variant", ["pisa", "pisa-bias"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_equals_the_formula(backend, dtype, variant):
    q, k, v = random_qkv(70, 40, keys=131, value_dim=24, dtype=dtype)
    actual = backend(piecewise_attention, q, k, v, 0.3, variant=variant, block_size=(32, 8))
    blocks = reference.runs(range(70), 32), reference.runs(range(131), 8)
    assert_matches(actual, expected(q, k, v, *blocks, 0.3, variant))


@pytest.mark.parametrize("tokens", [1, 63, 65, 129])
def test_full_density_is_dense(backend, tokens):
    q, k, v = random_qkv(tokens, 16)
    dense = reference.attention(q, k, v, torch.tensor(True), 0.25)
    assert_matches(backend(piecewise_attention, q, k, v, 1.0, block_size=64), dense)


@pytest.mark.parametrize("text_first", [True, False])
def test_video_with_padded_text(backend, text_first):
    q, k, v = random_qkv(105 + 9, 16, batch=2, heads=1)
    text, first = (slice(0, 9), 9) if text_first else (slice(105, None), 0)
    key_mask = torch.ones(2, 114, dtype=torch.bool)
    key_mask[1, text][5:] = False
    key_mask[0, 40:70] = False
    blocks = reference.runs((first + tile_order((3, 5, 7), 16)).tolist(), 16)
    want = expected(q, k, v, blocks, blocks, 0.3, key_mask=key_mask)
    for x in (k, v):
        x[:, 0][~key_mask] = math.nan
    settings = {"grid": (3, 5, 7), "block_size": 16, "exact_keys": text, "exact_queries": text}
    actual = backend(
        piecewise_attention, q, k, v, 0.3, variant="pisa", key_mask=key_mask, **settings
    )
    assert_matches(actual, want)


def test_all_tokens_exact_is_dense(backend):
    q, k, v = random_qkv(20, 16)
    dense = reference.attention(q, k, v, torch.tensor(True), 0.25)
    for side in ("exact_keys", "exact_queries"):
        assert_matches(
            backend(piecewise_attention, q, k, v, block_size=4, **{side: slice(None)}), dense
        )


def test_exact_tokens_as_slice_list_or_mask():
    q, k, v = random_qkv(64, 8)
    forms = slice(0, 5), [4, 3, 2, 1, 0], torch.arange(5), torch.arange(64) < 5
    first, *others = (piecewise_attention(q, k, v, block_size=4, exact_keys=x) for x in forms)
    assert all(torch.equal(first, other) for other in others)
    assert not torch.equal(first, piecewise_attention(q, k, v, block_size=4))


def test_tiles():
    assert tile_shape((1, 64, 64), 64) == (1, 8, 8)
    assert tile_shape((21, 30, 52), 64) == (4, 4, 4)
    order = tile_order((3, 5), 4).tolist()
    assert order == [0, 1, 5, 6, 2, 3, 7, 8, 4, 9, 10, 11, 12, 13, 14]


@pytest.mark.parametrize("name", ["pisa_aligned", "pisa_ragged_bias", "pisa_many_blocks"])
def test_equals_the_authors_kernel(backend, name):
    if not (folder := os.environ.get("DIFFATTN_VECTORS")):
        pytest.skip("DIFFATTN_VECTORS does not name a folder with the PISA authors' outputs")
    with safe_open(Path(folder, f"{name}.safetensors"), "pt") as file:
        settings = file.metadata()
        q, k, v, out, lse = map(file.get_tensor, ["q", "k", "v", "out", "lse_formula"])
    density, size, bias = (
        float(settings["density"]),
        int(settings["block_size"]),
        settings["use_bias"] == "true",
    )
    variant = "pisa-bias" if bias else "pisa"
    assert_matches(
        backend(piecewise_attention, q, k, v, density, variant=variant, block_size=size), (out, lse)
    )
    blocks = reference.runs(range(q.shape[2]), size)
    assert_matches((out, lse), expected(q, k, v, blocks, blocks, density, variant))
