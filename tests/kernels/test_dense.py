import math

import pytest
import torch
import torch.nn.functional as F

from diffattn.kernels import dense
from diffattn.kernels.backends import reference
from tests.kernels.conftest import DEVICES, assert_matches, random_qkv


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("gradient", [False, True])
def test_masked_attention_with_an_empty_row(device, dtype, gradient, monkeypatch):
    monkeypatch.setattr(dense, "CHUNK_ELEMENTS", 500)
    q, k, v = random_qkv(37, 16, keys=21, dtype=dtype)
    allowed = torch.rand(1, 1, 37, 21) < 0.7
    allowed[:, :, 5] = False
    bias = torch.where(allowed, 0.0, -math.inf)
    inputs = [x.to(device).requires_grad_(gradient) for x in (q, k, v)]
    out, lse = dense.dense_attention(*inputs, bias.to(device), 0.3)
    assert lse.requires_grad == gradient
    assert_matches((out.cpu(), lse.cpu()), reference.attention(q, k, v, allowed, 0.3))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_output_is_bit_identical_to_sdpa(device, dtype):
    q, k, v = (x.to(device) for x in random_qkv(100, 32, dtype=dtype))
    out, _ = dense.dense_attention(q, k, v, None, 32**-0.5)
    assert torch.equal(out, F.scaled_dot_product_attention(q, k, v))
