"""Every kind of edit keeps to its processor's heads and branch, without the processor's help."""

import pytest
import torch

import diffattn
from diffattn.extend import (
    Bias,
    Channels,
    ExtraKeys,
    Gain,
    Inputs,
    Output,
    Probe,
    Scale,
    SelectiveProcessor,
    Weight,
)
from tests import tiny

KEYS, THREE = (1, 2), torch.tensor(3.0).view(1, 1, 1, 1)
EDITS = {
    "Inputs": lambda a: Inputs(lambda q, k, v: (2 * q, k.flip(2), v + 1)),
    "Scale": lambda a: Scale(3.0),
    "Gain": lambda a: Gain(KEYS, THREE),
    "Bias": lambda a: Bias(KEYS, THREE),
    "Weight": lambda a: Weight(KEYS, THREE),
    "Channels": lambda a: Channels(a.q[..., :2], a.k[..., 2:4]),
    "ExtraKeys": lambda a: ExtraKeys(a.k[:, :, :3], -a.v[:, :, :3]),
    "Probe": lambda a: Probe(KEYS, lambda seen: [Bias(KEYS, 9 * seen.of(KEYS))]),
    "Output": lambda a: Output(lambda out, again: again(v=-a.v)),
}


def heads_outputs(*processors):
    """Of one layer, in a negative and a positive row: (rows, queries, heads, dim)."""
    unet, seen = tiny.shared_pipe("sd").unet, []
    layer = unet.mid_block.attentions[0].transformer_blocks[0].attn2
    torch.manual_seed(0)
    with (
        layer.to_out[0].register_forward_pre_hook(lambda _, args: seen.extend(args)),
        diffattn.attach(unet, *processors) as run,
    ):
        run.set_step(0, 1, ("negative", "positive"))
        unet(torch.randn(2, 4, 8, 8), 10, torch.randn(2, 6, 16))
    return seen[0].unflatten(-1, (layer.heads, -1))


@pytest.mark.parametrize(
    ("scope", "rows", "heads"),
    [
        ({"branch": "positive"}, [1], [0, 1]),
        ({"branch": "both", "heads": 1}, [0, 1], [1]),
        ({"branch": "negative", "heads": 0}, [0], [0]),
    ],
)
@pytest.mark.parametrize("kind", EDITS)
def test_an_edit_holds_within_the_scope_and_nowhere_else(kind, scope, rows, heads):
    class _Careless(SelectiveProcessor):
        def edits(self, call):
            yield EDITS[kind](call.attention)

    layers = "mid_block*attn2"
    plain, everywhere = heads_outputs(), heads_outputs(_Careless(branch="both", layers=layers))
    assert (everywhere - plain).abs().amax((1, 3)).min() > 1e-3
    expected = plain.clone()
    for row in rows:
        expected[row, :, heads] = everywhere[row, :, heads]
    torch.testing.assert_close(heads_outputs(_Careless(**scope, layers=layers)), expected)
