"""The processors in float64, from their formulas, with whole attention matrices.

It shares no code with diffattn's core or processors, and reaches attention by other means.
"""

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from benchmarks import reference
from tests import naive_sparse, tiny


@dataclass
class Stack:
    weights: dict = field(default_factory=dict)
    negative_weights: dict = field(default_factory=dict)
    renormalize: bool = True
    others: float = 1.0
    heads: tuple = (0, 1)  # of the word weights and DeLeak
    entities: tuple = ()
    strength: float = 1.2
    exclusive: bool = True
    image_image: bool = False
    entropy_power: float = 0.0
    density: float = 1.0  # in blocks of 4, after the first quarter of the steps
    variant: str = "pisa"
    orders: Iterator | None = None  # of queries and keys in each row of each call; else in tiles
    method: Callable | None = None  # another sparse one, from naive_sparse
    mapped: tuple = ()
    hooks: tuple = ()  # of Hooks


@dataclass
class At:
    """Where a hook is called: one row of the batch, in one attention call."""

    case: tiny.Case
    pipe: Any
    layer: str
    kind: str
    step: int
    steps: int
    part: str  # + or -
    output: int
    prompt: str
    grid: tuple
    picture: torch.Tensor  # positions among the queries, and outside cross-attention the keys
    text: torch.Tensor  # positions among the keys
    keys_of: Callable  # from a word to its positions among the keys
    hidden: torch.Tensor  # bool: the keys that the model masks
    scale: float
    qkv: tuple  # of this row as the model gave them: (heads, tokens, dim)
    rows: dict  # those of every row of this call, by (part, output)
    memory: dict  # lasts for the generation


class Hooks:
    """A method's formula, for one row of the batch. The hooks run in this order."""

    def inputs(self, at, q, k, v):
        """q and k may grow wider, and sparse methods then see the new channels."""
        return q, k, v

    def logits(self, at, logits):
        """(heads, queries, keys), after any sparse method and before the edits to words."""
        return logits

    def extra(self, at, q):
        """None, or the logits and values of further keys."""

    def bias(self, at, logits):
        """After DeLeak's edits. The call's own keys come first."""
        return logits

    def output(self, at, out, p, v):
        """p and v are the final probabilities and values of the call's own keys."""
        return out


def run(case, pipe, stack, prompt=tiny.PROMPT, **arguments):
    """The latents, and for each mapped word its (outputs, frames, height, width) map."""
    prompts = [prompt] if isinstance(prompt, str) else prompt
    naive = Naive(case, pipe, stack, prompts, arguments.get("num_inference_steps", 4))
    with contextlib.ExitStack() as hooks:
        for model in tiny.denoisers(pipe):
            hooks.enter_context(
                model.register_forward_pre_hook(naive.next_evaluation, with_kwargs=True)
            )
            hooks.enter_context(model.register_forward_hook(lambda *_: naive.enter("", None)))
            for name, module in attention_modules(model):
                hooks.enter_context(
                    module.register_forward_pre_hook(
                        lambda *_, name=name: naive.enter(name, case.kind(name))
                    )
                )
        with naive:
            latents = case.run(pipe, prompt, **arguments)
    outputs = range(len(latents))
    return latents, {
        w: torch.stack([mean_map(naive.maps[n, w], case.grid) for n in outputs])
        for w in stack.mapped
    }


def attention_modules(model):
    return [(name, each) for name, each in model.named_modules() if hasattr(each, "processor")]


def mean_map(history, grid):
    resized = [
        F.interpolate(each[None], grid[1:], mode="bilinear", antialias=True)[0] for each in history
    ]
    return torch.stack(resized).mean(0)


def tiles(grid):
    """Blocks of 2×2 tokens; those cut by the edge come last."""
    _, height, width = grid

    def place(item):
        t, y, x = item[1]
        return (y // 2 == height // 2 or x // 2 == width // 2, t, y // 2, x // 2)

    return [n for n, _ in sorted(enumerate(itertools.product(*map(range, grid))), key=place)]


class Naive(TorchFunctionMode):
    def __init__(self, case, pipe, stack, prompts, steps):
        super().__init__()
        self.case, self.pipe, self.stack, self.prompts, self.steps = (
            case,
            pipe,
            stack,
            prompts,
            steps,
        )
        self.evaluation, self.kind = -1, None
        self.history, self.maps = defaultdict(list), defaultdict(list)
        self.memory, self.tokens = defaultdict(dict), functools.cache(self.tokens)
        names = [name for name, _ in attention_modules(tiny.denoiser(pipe)) if case.kind(name)]
        self.blocks = len({name.rpartition(".")[0] for name in names})

    def next_evaluation(self, model, args, kwargs):
        self.evaluation += 1
        self.step, turn = divmod(self.evaluation, len(self.case.evaluations))
        self.parts, self.rows = self.case.evaluations[turn], len([*args, *kwargs.values()][0])
        self.blocks_seen = set()

    def enter(self, name, kind):
        self.layer, self.kind, self.call = name, kind, -1
        if kind:
            self.blocks_seen.add(name.rpartition(".")[0])

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is not F.scaled_dot_product_attention or self.kind is None:
            return function(*args, **kwargs)
        self.call += 1
        main_call = 0 if self.kind == "self" else self.case.main_call
        if main_call not in (None, self.call):
            return function(*args, **kwargs)
        q, k, v = args[:3] or (kwargs["query"], kwargs["key"], kwargs["value"])
        mask = torch.zeros(()) if kwargs.get("attn_mask") is None else kwargs["attn_mask"].cpu()
        hidden = (~mask if mask.dtype == torch.bool else mask < 0).expand(*q.shape[:3], k.shape[2])
        outputs, self.in_call = self.rows // len(self.parts), {}
        for n in range(len(q)):
            part, output = divmod(n if main_call is not None else self.call, outputs)
            self.in_call[self.parts[part], output] = tuple(x[n].cpu().double() for x in (q, k, v))
        results = [
            self.attend(*row, hidden[n, 0, 0], *place, outputs)
            for n, (place, row) in enumerate(self.in_call.items())
        ]
        return torch.stack(results).to(q)

    def tokens(self, word, prompt, text_length):
        """Where the word's own token ids recur in the prompt's."""
        found = set()
        for name, start in self.case.streams:
            tokenizer = getattr(self.pipe, name)
            ids, *spellings = tokenizer(
                [prompt, word, f" {word}"], add_special_tokens=False
            ).input_ids
            start += text_length - len(ids) if start < 0 else 0
            for part, i in itertools.product(spellings, range(len(ids))):
                if ids[i : i + len(part)] == part:
                    found.update(range(start + i, start + i + len(part)))
        return sorted(found)

    def attend(self, q, k, v, hidden, part, output, outputs):
        case, stack, positive = self.case, self.stack, part != "-"
        prompt = (
            self.prompts[output * len(self.prompts) // outputs] if positive else case.negative or ""
        )
        is_cross, is_joint = self.kind == "cross", self.kind == "joint"
        grid, trained = case.grid, case.trained_grid
        if self.layer.startswith("mid_block"):
            grid, trained = ((1, h // 2, w // 2) for _, h, w in (grid, trained))
        size, keys = math.prod(grid), k.shape[1]
        not_text = 0 if is_cross else case.before + size + case.references + case.after
        text_length = keys - not_text
        first_picture = case.before + (text_length if is_joint and case.text_first else 0)
        first_text = 0 if case.text_first else not_text
        picture = torch.arange(size) + first_picture

        def keys_of(word):
            found = self.tokens(word, prompt, text_length) if is_cross or is_joint else []
            return [first_text + n for n in found if n < text_length]

        scale = q.shape[-1] ** -0.5
        if not is_cross:
            now = keys - int(hidden.sum())
            scale *= (
                math.log(now) / math.log(now - size + math.prod(trained))
            ) ** stack.entropy_power
        text = first_text + torch.arange(text_length if is_cross or is_joint else 0)
        at = At(
            case, self.pipe, self.layer, self.kind, self.step, self.steps, part, output, prompt,
            grid, picture, text, keys_of, hidden, scale, (q, k, v), self.in_call,
            self.memory["hooks"],
        )  # fmt: skip
        for hooks in stack.hooks:
            q, k, v = hooks.inputs(at, q, k, v)
        logits = scale * q @ k.mT
        approximate, first_order = torch.zeros_like(logits), torch.zeros_like(at.qkv[0])
        is_sparse = not is_cross and self.step >= self.steps // 4
        tall = (grid[0], grid[1] + case.references // grid[2], grid[2])
        if stack.density < 1 and is_sparse:
            sparse = torch.arange(math.prod(tall)) + first_picture
            in_tiles = [sparse[tiles(tall)].expand(len(q), -1)] * 2
            orders = next(stack.orders) if stack.orders else in_tiles
            for h in range(len(q)):
                blocks = [reference.runs(order[h].tolist(), 4) for order in orders[:2]]
                head = reference.Head((q[h], k[h], v[h]), blocks, scale, stack.variant)
                density = float(orders[2][h]) if stack.variant == "adaptive" else stack.density
                logits[h], approximate[h], first_order[h] = head.terms(head.select(density))

        logits[..., hidden] = -math.inf
        # A correction is one more key, without a value, and a term of the numerator.
        extra, residual = torch.full_like(logits[..., :1], -math.inf), 0 * first_order
        if stack.method and is_sparse:
            own = slice(first_picture, first_picture + math.prod(tall))
            given = (scale * q, k, v, logits, q.shape[-1] ** -0.5, own, tall, tiles(tall))
            memory = self.memory[self.layer, part, output]
            correction = stack.method(naive_sparse.Row(*given, self.step, memory))
            keep, term = correction or (1.0, 0.0)
            mass = logits[:, own].exp().sum(-1, keepdim=True) / keep
            extra[:, own], residual[:, own] = (mass * (1 - keep)).log(), mass * term
        for hooks in stack.hooks:
            logits = hooks.logits(at, logits)
        logits, v = torch.cat([logits, extra], -1), F.pad(v, (0, 0, 0, 1))
        for more in filter(None, [hooks.extra(at, q) for hooks in stack.hooks]):
            logits, v = torch.cat([logits, more[0]], -1), torch.cat([v, more[1]], 1)
        if positive and stack.entities:
            self.deleak(
                logits,
                (part, output),
                grid,
                picture,
                [keys_of(e) for e in stack.entities],
                is_cross,
                is_joint,
            )

        for hooks in stack.hooks:
            logits = hooks.bias(at, logits)
        factor = torch.ones(len(q), 1, logits.shape[2], dtype=torch.float64)
        weights = stack.weights if positive else stack.negative_weights
        for head in stack.heads:
            for word, weight in weights.items():
                factor[head, :, keys_of(word)] *= weight
            if named := {key for word in weights for key in keys_of(word)}:
                factor[head, :, list(set(keys_of(prompt)) - named)] *= stack.others
        p = (
            (logits + factor.log()).softmax(-1)
            if stack.renormalize
            else logits.softmax(-1) * factor
        )

        if part == "+" and (is_cross or is_joint):
            for word in stack.mapped:
                self.maps[output, word].append(
                    p[:, picture][..., keys_of(word)].sum(-1).mean(0).view(grid)
                )
        out = p @ v + (p[..., :keys] * approximate).sum(-1, keepdim=True) * first_order
        if stack.method:
            out = out + residual / (logits + factor.log()).exp().sum(-1, keepdim=True)
        for hooks in stack.hooks:
            out = hooks.output(at, out, p[..., :keys], v[:, :keys])
        return out

    def deleak(self, logits, output, grid, picture, entity_keys, is_cross, is_joint):
        stack, heads = self.stack, list(self.stack.heads)
        p = logits.softmax(-1)[heads].mean(0)
        clock = (self.step * self.blocks + len(self.blocks_seen) - 1) / (self.steps * self.blocks)
        if (is_cross or is_joint) and 12 / 1140 <= clock < 684 / 1140:
            for entity, keys in enumerate(entity_keys):
                self.history[output, entity].append(p[picture][:, keys].sum(-1).view(grid))
        if clock < 18 / 1140 or not self.history[output, 0]:
            return
        maps = torch.stack(
            [mean_map(self.history[output, e], grid).flatten() for e in range(len(entity_keys))]
        )
        z = ((maps - maps.mean(1, keepdim=True)) / maps.std(1, keepdim=True)).nan_to_num()
        masks = [picture[(row > 1) & ((row == z.amax(0)) | (not stack.exclusive))] for row in z]
        for head in heads:
            for mask, keys in zip(masks, entity_keys, strict=True):
                logits[head, mask[:, None], keys] *= stack.strength
            for a, b in itertools.permutations(range(len(masks)), 2):
                logits[head, masks[a][:, None], entity_keys[b]] = -math.inf
                if stack.image_image and not is_cross and len(masks[a]) * len(masks[b]) > 1:
                    links = p[masks[a][:, None], masks[b]]
                    rows, columns = (links > links.mean() + links.std()).nonzero().T
                    logits[head, masks[a][rows], masks[b][columns]] = -math.inf
