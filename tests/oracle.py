"""Where a word and the picture lie in a stock pipeline's attention, found without diffattn."""

import contextlib
import functools
import math
import re

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from diffattn.extend import Bias, SelectiveProcessor
from tests.tiny.job import DENOISERS

# The word is in every prompt, at another place in each. Only positive ones have "spotted".
PROMPTS = ("a spotted cow and a brown horse", "the green apples beside a spotted cow")
NEGATIVE = "a dark blurry cow"
NOT_THE_PICTURES = "txt_mode|token_refiner|context_refiner|audio|text_transformer"


def ramp(grid):
    """A number for each token of a picture, which no other order of its axes would give."""
    frame, row, column = torch.cartesian_prod(*map(torch.arange, grid)).T
    return 1 + (frame + 2 * row.sin() + 3 * column.cos()) / 2


class Ramp(SelectiveProcessor):
    """Adds the ramp to the logits of a word."""

    word: str | int = "cow"

    def layer_kinds(self):
        return ("cross", "joint")

    def required_words(self):
        return [self.word]

    def edits(self, call):
        keys, amount = call.find([self.word]), torch.zeros(call.attention.q.shape[2], 1)
        amount[call.picture, 0] = ramp(call.geometry.grid)
        yield Bias(keys.positions, amount * keys.members[:, None, None, :, 0])


class _Attention(TorchFunctionMode):
    """`attend(layer, q, k, v, options)` stands in for SDPA. Outside the denoiser, layer is None."""

    def __init__(self, pipe, attend):
        super().__init__()
        self.attend, self.layer = attend, None
        self.modules = [
            (name, module)
            for part in DENOISERS
            if (model := getattr(pipe, part, None)) is not None
            for name, module in model.named_modules()
            if hasattr(module, "processor")
        ]

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not F.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        options = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False))
        options |= kwargs or {}
        return self.attend(self.layer, *map(options.pop, ("query", "key", "value")), options)

    def run(self, work):
        with contextlib.ExitStack() as hooks:
            for name, module in self.modules:
                enter = module.register_forward_pre_hook(lambda *_, n=name: self._now(n))
                hooks.enter_context(enter)
                hooks.enter_context(module.register_forward_hook(lambda *_: self._now(None)))
            with self:
                return work()

    def _now(self, layer):
        self.layer = layer


def _unmixed(pipe, work):
    """The queries and keys of each call, where no attention mixes the tokens."""
    calls = []

    def attend(layer, q, k, v, options):
        calls.extend([(q, k)] if layer else [])
        return v.new_zeros(*q.shape[:3], v.shape[3])

    _Attention(pipe, attend).run(work)
    return calls


@contextlib.contextmanager
def _cow_changed(pipe):
    """In what each text encoder makes of a positive prompt."""

    def change(tokenizer, args, kwargs, output):
        ids = args[0] if args else kwargs["input_ids"]
        words = [[tokenizer.decode([n]).strip() for n in row] for row in ids.tolist()]
        pairs = [zip(["", *row], row, strict=False) for row in words]
        is_cow = torch.tensor([[x == ("spotted", "cow") for x in row] for row in pairs])
        states = [output[0], *(getattr(output, "hidden_states", None) or ())]
        for x in {id(x): x for x in states if x.shape[:-1] == ids.shape}.values():
            x[is_cow] = x[is_cow].roll(3, 1)

    with contextlib.ExitStack() as hooks:
        for name, encoder in pipe.components.items():
            if name.startswith("text_encoder") and encoder is not None:
                tokenizer = getattr(pipe, name.replace("text_encoder", "tokenizer"), None)
                tokenizer = tokenizer or pipe.processor
                inner = encoder.model if "MiniMax" in type(pipe).__name__ else encoder
                hook = lambda _, *rest, own=tokenizer: change(own, *rest)  # noqa: E731
                hooks.enter_context(inner.register_forward_hook(hook, with_kwargs=True))
        yield


def _moved(before, after, share):
    moves = (after - before).norm(dim=3).mean(1)
    return moves > (share * moves.max()).clamp(min=0.02 * before.norm(dim=3).mean())


def with_ramp(pipe, run, grid, other_noise=None, other_word=None):
    """The result of `run()` with Ramp's bias. The last two are like `run`, but for that."""
    plain = _unmixed(pipe, run)
    reseeded = functools.partial(run, generator=torch.Generator().manual_seed(7))
    noise = _unmixed(pipe, other_noise or reseeded)
    word = _unmixed(pipe, other_word or _cow_changed(pipe)(run))
    calls = zip(plain, noise, word, strict=True)

    def attend(layer, q, k, v, options):
        if layer:
            (q0, k0), (q1, k1), (_, k2) = next(calls)
            is_picture = _moved(q0, q1, 0.001)
            is_cow = _moved(k0, k2, 0.25) & ~_moved(k0, k1, 0.1)
            if is_picture.any() and is_cow.any() and not re.search(NOT_THE_PICTURES, layer):
                bias = torch.zeros(len(q), 1, q.shape[2], k.shape[2])
                own = grid
                while math.prod(own) > q.shape[2]:  # deeper in a UNet
                    own = (1, own[1] // 2, own[2] // 2)
                for row, moved in enumerate(is_picture):
                    # Reference frames and sound come before the picture, and are noisy too.
                    picture = moved.nonzero()[-math.prod(own) :, 0]
                    bias[row, 0, picture] = ramp(own)[:, None] * is_cow[row]
                mask = options.get("attn_mask")
                if mask is not None:
                    bias = bias.where(mask, -math.inf) if mask.dtype == torch.bool else bias + mask
                options["attn_mask"] = bias
        return F.scaled_dot_product_attention(q, k, v, **options)

    return _Attention(pipe, attend).run(run)
