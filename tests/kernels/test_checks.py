import math

import pytest
import torch

from diffattn.errors import SettingError
from diffattn.kernels import backends, block_sparse_attention, piecewise_attention
from diffattn.kernels.backends import cpu
from tests.kernels.conftest import random_qkv

X = torch.zeros(1, 2, 10, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": X[0]}, "shape"),
        ({"k": X[:, :1]}, "agree"),
        ({"v": X[:, :, :9]}, "agree"),
        ({"q": X[:, :, :0]}, "empty"),
        ({"v": torch.zeros(1, 2, 10, 257)}, "256"),
        ({"q": X.half()}, "float32"),
        (dict.fromkeys("qkv", X.double()), "float32"),
        ({"k": X.to("meta")}, "one device"),
        ({"density": math.nan}, "density"),
        ({"density": 0}, "density"),
        ({"scale": math.inf}, "scale"),
        ({"block_size": 0}, "block_size"),
        ({"block_size": (4, 4, 4)}, "block_size"),
        ({"grid": (3, 3)}, "grid"),
        ({"variant": "piza"}, "Did you mean 'pisa'"),
        ({"precision": "int4"}, "Did you mean 'int8'"),
        ({"backend": "cpp"}, "Did you mean 'cpu'"),
        ({"key_mask": torch.ones(1, 10)}, "boolean"),
        ({"key_mask": torch.ones(1, 9, dtype=torch.bool)}, r"\(1, 10\)"),
        ({"exact_keys": [10]}, "exact_keys"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(SettingError, match=message):
        piecewise_attention(**{"q": X, "k": X, "v": X, **change})


def test_block_mask_of_the_wrong_shape():
    with pytest.raises(SettingError, match=r"\(1, 2, 3, 3\)"):
        block_sparse_attention(X, X, X, torch.ones(1, 2, 2, 3, dtype=torch.bool), 4)


def test_torch_serves_where_nothing_was_compiled(monkeypatch):
    q, k, v = random_qkv(40, 8)
    expected = piecewise_attention(q, k, v, block_size=4, backend="torch")
    monkeypatch.setattr(cpu, "library", lambda: None)
    assert torch.equal(piecewise_attention(q, k, v, block_size=4), expected)
    with pytest.raises(SettingError, match="compiler"):
        piecewise_attention(q, k, v, backend="cpu")
    assert backends.for_device(None, torch.device("mps")) == "torch"
