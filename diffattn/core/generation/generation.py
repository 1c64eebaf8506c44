"""The state of one generation, and what happens at each of its attention calls."""

import contextlib
import copy
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from diffattn.compat import skips_scores, uncompiled
from diffattn.core.executor.execute import execute
from diffattn.core.executor.masks import with_mask_of_keys
from diffattn.core.executor.reorder import as_given, in_order
from diffattn.core.executor.ulysses import Ulysses
from diffattn.core.generation.layouts import Layout, Layouts
from diffattn.core.generation.scope import scoped
from diffattn.core.generation.stack import Placement, Stack, kernel_clash
from diffattn.core.probe.inputs import text_name
from diffattn.errors import ModelError, PromptError
from diffattn.extend import (
    AttentionInputs,
    Batch,
    Call,
    Correct,
    Edit,
    ExtraKeys,
    Geometry,
    Kernel,
    Layer,
    Report,
    Row,
)
from diffattn.extend.batch import rows_of
from diffattn.extend.edits import all_of
from diffattn.extend.evaluation import Editor, Kinds
from diffattn.extend.passes import tensors_in
from diffattn.extend.report import Log
from diffattn.families.base import Branch, Part
from diffattn.prompts.encoding import Prompts
from diffattn.prompts.words import Mark, occurrences
from diffattn.protocols import Denoiser
from diffattn.timing.speed import Stopwatch, Timing


class Generation:
    def __init__(self, stack: Stack, prompts: Prompts | None = None):
        self.stack, self.prompts = stack, prompts
        self._thread = threading.get_ident()
        self.step, self.steps = 0, 1
        self.states = {each: each.processor.start() for each in stack.placements}
        self.logs = {each: Log(each.name) for each in stack.placements}
        self._editors: dict[Placement, Editor] = {
            each: each.processor.edits for each in stack.placements
        }
        self._aside: Generation | None = None
        self._batches: dict[object, Batch] = {}
        self._turns: Counter[object] = Counter()
        self._layouts = Layouts(stack)
        self._given_up: set[Layer] = set()
        self._awaited: list[Layer] = []  # of the first evaluation, until one of them runs
        self._checked: dict[Layer, set[object]] = defaultdict(set)
        self.sparse_layers = {
            layer
            for each in stack.placements
            if each.processor.required_kernel() == "own"
            for layer in each.heads
        }
        self.timing = Timing()

    def is_mine(self) -> bool:
        """False on other threads, which may run another pipeline on the same denoiser."""
        return threading.get_ident() == self._thread

    @property
    def running(self) -> "Generation":
        """Itself, or during a side pass what stands in for it."""
        return self._aside or self

    @contextlib.contextmanager
    def aside(
        self, owner: Placement, editor: Editor | None, batch: Batch, joined_by: Kinds
    ) -> Iterator[None]:
        """Let a side pass run, which only its owner and processors of some classes edit."""
        side = copy.copy(self)
        guests = [each for each in self._editors if isinstance(each.processor, joined_by)]
        side._editors = {each: self._editors[each] for each in guests if each is not owner}
        side.states = self.states | {each: each.processor.start() for each in side._editors}
        side._editors |= {owner: editor} if editor else {}
        always = [each for each in self._editors if each.processor.joins_side_passes]
        side._editors |= {each: self._editors[each] for each in always if each is not owner}
        side.logs = {each: Log(each.name) for each in self.logs}
        if owner.processor.drawn_prompts():
            side._editors = self._editors | ({owner: editor} if editor else {})
            side.states, side.logs = self.states, self.logs
        side.batch, self._aside = batch, side
        try:
            yield
        finally:
            self._aside = None

    def note(self, text: str, layer: Layer | None = None) -> None:
        """Add to the report of every processor, or of those on one layer."""
        for each, log in self.logs.items():
            if layer is None or layer in each.heads:
                log.note(text)

    def give_up(self, layer: Layer) -> None:
        """Leave a layer to a processor of the pipeline's own."""
        self._given_up.add(layer)
        for each, log in self.logs.items():
            if layer in each.heads:
                log.warn(
                    f"the layers that {type(layer.module.processor).__name__} holds are not edited"
                )

    def require_words(self, used: Sequence[Branch]) -> None:
        """Look up every word, given the guidance branches that this generation has."""
        assert self.prompts is not None
        self.prompts.require_marks_are_read()
        texts = [text for each in self.stack.placements for text in each.processor.drawn_prompts()]
        drawn = [*map(self.stack.rewrite, texts)]
        for each in self.stack.placements:
            branches = [branch for branch in each.branches if branch in used]
            if not branches:
                raise PromptError(
                    f"{each.name} applies to the negative branch, which this call does not have. "
                    "Turn classifier-free guidance on."
                )
            marks = self.prompts.marks(branches) if each.rewrites else []
            for word in [*each.processor.required_words(), *marks]:
                is_drawn = isinstance(word, str) and any(occurrences(word, x) for x in drawn)
                if is_drawn and "positive" in branches and not each.has_step_hooks:
                    continue
                if isinstance(word, str | Mark):
                    self.prompts.require(word, branches)

    def require_attention(self) -> None:
        """Raise if the first evaluation went round all of our layers."""
        if self._awaited:
            raise ModelError(
                f"The denoiser ran without calling the processor of {self._awaited[0].name} or "
                "of any other chosen layer, so its attention cannot be reached. Load the stock "
                "model, without fused or replaced blocks."
            )

    def begin_segment(self) -> None:
        """The steps start again, on other latents: what sparse methods kept is of no more use."""
        self._turns.clear()
        for each in self.stack.placements:
            if each.processor.required_kernel() == "own":
                self.states[each] = each.processor.start()

    def begin_evaluation(
        self,
        model: Denoiser,
        inputs: dict[str, Any],
        parts: tuple[Part, ...] | None,
        is_tile: bool = False,
    ) -> None:
        """Take note of the arguments of one forward pass. `parts` is None if nobody knows them."""
        model, family = uncompiled(model), self.stack.family
        if not self._batches:
            own = set(model.modules())
            ours = [each for each in self.stack.edited_layers() if each not in self._given_up]
            self._awaited = [layer for layer in ours if layer.module in own]
        if getattr(model, "is_cache_enabled", False):
            self.note("a cache is on, and what it skips is neither edited nor recorded")
        request = self.prompts.request if self.prompts else None
        config, rows = getattr(model, "config", {}), None
        text = inputs.get((text_name(inputs) or "") if family.is_guess else family.text_input)
        if self.prompts and self.prompts.tracer and text is not None:
            self.prompts.tracer.follow(text)
            if parts is None and (sources := self.prompts.tracer.sources()):
                parts, rows = rows_of(sources)
        tokens = self._layouts.read(model, inputs, request, parts)
        if self._layouts.probed:
            self.note(str(self._layouts.probed))
        self.tokens = tokens._replace(is_tile=is_tile or tokens.is_tile)
        stride = family.vae_stride(request and request.pipe)
        self.geometry = Geometry(family, config, tokens.latent_size, stride)
        self.batch = self._batch(len(inputs["latents"]), parts or ("positive",), rows)
        if self.tokens.is_tile:
            self.stack.refuse_tiles()
        if self.sparse_layers:
            self.timing.begin_evaluation(tensors_in(inputs)[0].device)

    def _batch(self, size: int, parts: tuple[Part, ...], rows: tuple[Row, ...] | None) -> Batch:
        """The same one in every step, since processors keep things by it."""
        turn = 0
        if self.tokens.is_tile or parts == ("perturbed",):  # one step may have several of these
            turn = self._turns[self.step, size, parts] = self._turns[self.step, size, parts] + 1
        shape = (size, parts, self.tokens.text_length)
        return self._batches.setdefault((*shape, rows, turn), Batch(*shape, self.prompts, rows))

    def active(self, layer: Layer) -> list[Placement]:
        """The processors that apply to the layer now."""
        self._awaited = []
        if layer.kind != "cross" and skips_scores(layer.module):
            return []
        return [
            each
            for each in self._editors
            if layer in each.heads
            and each.covers(self.step, self.steps)
            and any(branch in each.branches for branch in self.batch.branches)
        ]

    def may_skip(self, layer: Layer) -> bool:
        """Whether the layer may do without attention, being perturbed or none of the picture's."""
        if self._layouts.probed and not self._layouts.probed.failure:
            self.note("left alone the layers that make no attention call", layer)
            return True
        return "perturbed" in self.batch.parts

    def is_timed(self, layer: Layer) -> bool:
        return layer in self.sparse_layers

    def attend(self, layer: Layer, attention: AttentionInputs, parallel_config: Any) -> Tensor:
        """The layer's edited attention: (batch, heads, queries, dim)."""
        if parallel_config is None:
            return self._attend(layer, attention)
        if self.stack.family.is_guess or self.tokens.order:
            limits = self.stack.family.limits or "Run this model on one device."
            raise ModelError(f"Cannot work under context parallelism. {limits}")
        picture = [math.prod(self.geometry.grid) + sum(self.tokens.extras)]
        text = [self.batch.text_length]
        joined = [*text, *picture] if self.stack.family.text_first else [*picture, *text]
        queries = joined if layer.kind == "joint" else picture
        ulysses = Ulysses(
            parallel_config, attention, queries, text if layer.kind == "cross" else queries
        )
        return ulysses.scatter(self._attend(layer, ulysses.whole()))

    def _attend(self, layer: Layer, given: AttentionInputs) -> Tensor:
        stopwatch, given = Stopwatch(given.q.device), replace(given, checked=self._checked[layer])
        tokens = self.tokens._replace(text_length=self.batch.text_length)
        if (layout := self._layouts.of(layer, given, self.geometry, tokens)) is None:
            return given.stock()
        if layout.spans.geometry.flat:
            self.note("found no grid, so the picture's tokens count as one row", layer)
        a, aside = with_mask_of_keys(given), list[ExtraKeys]()
        if layout.order:
            a, aside = in_order(a, layout.order)
        asked = {
            each: edits
            for each in self.active(layer)
            if layout.kind in each.processor.layer_kinds()
            and (edits := self._ask(each, layer, a, layout))
        }
        kernels = [each for each, edits in asked.items() for _ in all_of(Kernel, edits)]
        if len(kernels) > 1:
            raise kernel_clash(kernels[0], kernels[1], layer)
        if not kernels:
            asked = {each: edits for each, edits in asked.items() if not all_of(Correct, edits)}
        every_edit = [edit for edits in asked.values() for edit in edits]
        if asked:
            out, route, density = execute(a, [*every_edit, *aside])
            out = as_given(out, layout.order, given.q.shape[2]) if layout.order else out
        else:
            out, route, density = given.stock(), "stock", None
        stopwatch.stop()
        if self.is_timed(layer) and layout.kind != "cross":
            backend = next((kernel.backend for kernel in all_of(Kernel, every_edit)), None)
            self.timing.add(a.q, a.k, backend, stopwatch)
        if density is not None:
            self.logs[kernels[0]].densities.append(density)
        for each in asked:
            self.logs[each].record(layer.name, self.step, route, stopwatch)
            if a.backend and route != "stock":
                self.logs[each].note(f"set the {a.backend!r} attention backend aside")
        return out

    def _ask(self, each: Placement, layer: Layer, a: AttentionInputs, layout: Layout) -> list[Edit]:
        spans = layout.spans
        if each.processor.needs_grid and spans.geometry.flat:
            raise ModelError(
                f"{each.name} needs the picture's grid, and none was found in {layer.name}. "
                f"{self.stack.family.limits}"
            )
        chosen, here = each.heads[layer], range(a.heads.start, a.heads.stop)
        call = Call(
            attention=a,
            layer=self.stack.as_kind(layer, layout.kind),
            batch=self.batch.attended(len(a.q), a.row, spans.text.stop - spans.text.start),
            **spans._asdict(),
            step=self.step,
            steps=self.steps,
            marks=self.batch.prompts.all_marks if self.batch.prompts else (),
            branches=each.branches,
            heads=[n for n, head in enumerate(here) if chosen is None or head in chosen],
            head_count=len(chosen) if chosen else layer.heads or a.q.shape[1],
            state=self.states[each],
            log=self.logs[each],
        )
        call.log.was_asked = True
        edits = list(self._editors[each](call) or ())
        return edits if call.covers_all else [scoped(edit, call) for edit in edits]

    def warn_of_idle_processors(self) -> None:
        for each, log in self.logs.items():
            if not log.was_asked:
                in_time = any(each.covers(step, self.steps) for step in range(self.steps))
                missed = f"during={each.processor.during} covers none of the {self.steps} steps"
                reason = "its layers did not run" if in_time else missed
                log.warn(f"never active: {reason}")
            elif each.processor.required_kernel() == "own" and not log.steps:
                reasons = "; ".join(note for note in log.notes if note.startswith("dense "))
                log.warn(f"no attention call was sparse ({reasons or 'it asked for no kernel'})")

    def report(self) -> Report:
        return Report(tuple(log.entry() for log in self.logs.values()), self.timing.speed())
