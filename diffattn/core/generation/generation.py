"""The state of one generation, and what happens at each of its attention calls."""

import copy
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from diffattn.compat import is_cached, skips_scores, uncompiled
from diffattn.core.executor.checks import checked
from diffattn.core.executor.execute import execute
from diffattn.core.executor.inputs import from_token_order, to_token_order, with_key_mask
from diffattn.core.executor.ulysses import Ulysses
from diffattn.core.generation.layouts import Layout, checked_probe, described_layout, probed_layout
from diffattn.core.generation.scope import scoped
from diffattn.core.generation.stack import Placement, Stack, kernel_clash
from diffattn.core.intercept.hook import Receiver
from diffattn.core.probe.infer import ProbeResult
from diffattn.core.probe.inputs import text_name
from diffattn.errors import ModelError, PromptError, error_field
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
from diffattn.extend.report import Log
from diffattn.extend.sparse import NO_KERNEL
from diffattn.extend.tensors import tensors_in
from diffattn.families.base import Branch, Part
from diffattn.prompts.encoding import Prompts
from diffattn.prompts.words import Target, occurrences
from diffattn.protocols import Denoiser
from diffattn.timing import Stopwatch, Timing


class Generation(Receiver):
    """Holds the state of one pipeline call, and edits each attention call that it is handed."""

    def __init__(self, stack: Stack, prompts: Prompts | None = None):
        self.stack, self.prompts = stack, prompts
        self.step, self.steps = 0, 1
        self.states = {
            each: error_field(each.name)(each.processor.start)() for each in stack.placements
        }
        self.logs = {each: Log(each.name) for each in stack.placements}
        self._editors: dict[Placement, Editor] = {
            each: each.processor.edits for each in stack.placements
        }
        self._batches: dict[object, Batch] = {}
        self._repeats: Counter[object] = Counter()
        self._probed: ProbeResult | None = None  # where the model has no description
        self._skipped: set[Layer] = set()
        self._not_yet_run: list[Layer] = []  # of the first evaluation, until one of them runs
        self._checked: dict[Layer, set[object]] = defaultdict(set)
        self.sparse_layers = {
            layer for each in stack.placements if each.is_sparse for layer in each.heads
        }
        self.timing = Timing()

    def for_side_pass(
        self, owner: Placement, editor: Editor | None, batch: Batch, joined_by: Kinds
    ) -> "Generation":
        """Return a copy of this generation for an extra forward pass run by processor `owner`.

        In it, `editor` is called in place of that processor's `edits` method. Other processors take
        part if they are instances of `joined_by` or set `joins_side_passes`. All take part if the
        owner has `drawn_prompts`.
        """
        side, own = copy.copy(self), {owner: editor} if editor else {}
        side.batch = batch
        if owner.processor.drawn_prompts():  # part of the picture, so every processor edits it
            side._editors = self._editors | own
            return side
        others = {each: edits for each, edits in self._editors.items() if each is not owner}
        joined = {each: others[each] for each in others if isinstance(each.processor, joined_by)}
        always = {each: others[each] for each in others if each.processor.joins_side_passes}
        side._editors = joined | own | always
        side.states = self.states | {each: each.processor.start() for each in joined}
        side.logs = {each: Log(each.name) for each in self.logs}
        return side

    def note(self, text: str, layer: Layer | None = None) -> None:
        """Add a note to the report of every processor, or of the processors on one layer."""
        for each, log in self.logs.items():
            if layer is None or layer in each.heads:
                log.note(text)

    def skip_layer(self, layer: Layer) -> None:
        """Leave a layer unedited because the pipeline has put its own processor there, and warn."""
        self._skipped.add(layer)
        for each, log in self.logs.items():
            if layer in each.heads:
                log.warn(
                    f"the layers that {type(layer.module.processor).__name__} holds are not edited"
                )

    def require_words(self, used: Sequence[Branch]) -> None:
        """Raise if a processor needs a word that no prompt has, or a branch not among `used`."""
        assert self.prompts is not None
        self.prompts.require_marks_are_read()
        texts = [text for each in self.stack.placements for text in each.processor.drawn_prompts()]
        self._drawn, self._used = [*map(self.stack.rewrite, texts)], used
        for each in self.stack.placements:
            branches = [branch for branch in each.branches if branch in used]
            if not branches:
                raise PromptError(
                    f"{each.name} applies to the negative branch, which this call does not have. "
                    "Turn classifier-free guidance on.",
                    field=each.name,
                )
            for word in each.processor.required_words():
                if isinstance(word, str):
                    self._require_word(each, word)
            if each.rewrites:
                self.prompts.require_marks(branches)

    def _require_word(self, each: Placement, word: str) -> None:
        assert self.prompts is not None
        is_drawn = any(occurrences(word, x) for x in self._drawn)
        if not (is_drawn and "positive" in each.branches and not each.has_step_hooks):
            holders = (
                k for k, x in each.processor if isinstance(x, dict | tuple | list) and word in x
            )
            with error_field(".".join([each.name, *holders][:2])):
                self.prompts.require(word, [x for x in each.branches if x in self._used])

    def require_found(self, each: Placement, words: Sequence[Target], batch: Batch) -> None:
        """Raise if one of the `words` that a processor looks up is in none of its prompts.

        A processor that overrides `required_words` is exempt, since it says itself which must
        occur.
        """
        if self.prompts is None or each.processor.defines("required_words"):
            return
        known = self.logs[each].words
        for word in words:
            if isinstance(word, str) and word not in known:
                rows = [row for row in batch.rows if row.branch in each.branches]
                is_here = any(batch.positions(word, row) for row in rows)
                if not (is_here or self.prompts.is_scheduled(word, each.branches, self.steps)):
                    self._require_word(each, word)
                known.add(word)

    def require_attention(self) -> None:
        """Raise if the first forward pass called none of the chosen layers."""
        if self._not_yet_run:
            raise ModelError(
                f"The denoiser ran without calling the processor of {self._not_yet_run[0].name} or "
                "of any other chosen layer, so its attention cannot be reached. Load the stock "
                "model, without fused or replaced blocks."
            )

    def begin_segment(self) -> None:
        """Reset the sparse methods' state, because the steps start again on other latents."""
        self._repeats.clear()
        for each in self.stack.placements:
            if each.is_sparse:
                self.states[each] = each.processor.start()

    def begin_evaluation(
        self,
        model: Denoiser,
        inputs: dict[str, Any],
        parts: tuple[Part, ...] | None,
        is_tile: bool = False,
    ) -> None:
        """Work out the token layout, grid and batch of the forward pass that is about to run.

        `parts` are the guidance branches of its batch, or None if they are unknown.
        """
        model, family = uncompiled(model), self.stack.family
        if not self._batches:
            own = set(model.modules())
            ours = [each for each in self.stack.edited_layers() if each not in self._skipped]
            self._not_yet_run = [layer for layer in ours if layer.module in own]
        if getattr(model, "is_cache_enabled", False) or is_cached(model):
            self.note("a cache is on, and what it skips is neither edited nor recorded")
        request = self.prompts.request if self.prompts else None
        config, rows = getattr(model, "config", {}), None
        text = inputs.get((text_name(inputs) or "") if family.is_guess else family.text_input)
        if self.prompts and self.prompts.tracer and text is not None:
            self.prompts.tracer.follow(text)
            if parts is None and (sources := self.prompts.tracer.sources()):
                parts, rows = rows_of(sources)
        tokens = family.tokens(inputs, config, request)
        if family.is_guess:
            self._probed = checked_probe(self.stack, model, inputs, parts)
            tokens = tokens._replace(text_length=self._probed.text_length)
            self.note(str(self._probed))
        elif tokens.order:
            tokens = tokens._replace(order=tokens.order.to(inputs["latents"].device))
        self.tokens = tokens._replace(is_tile=is_tile or tokens.is_tile)
        stride = family.vae_stride(request and request.pipe)
        self.geometry = Geometry(family, config, tokens.latent_size, stride)
        self.batch = self._batch(len(inputs["latents"]), parts or ("positive",), rows)
        if self.tokens.is_tile:
            self.stack.refuse_tiles()
        if self.sparse_layers:
            self.timing.begin_evaluation(tensors_in(inputs)[0].device)

    def _batch(self, size: int, parts: tuple[Part, ...], rows: tuple[Row, ...] | None) -> Batch:
        """Return the Batch that describes this forward pass's rows.

        Matching passes of later steps get the same object, so that results cached for it are
        reused.
        """
        repeat = 0
        if self.tokens.is_tile or parts == ("perturbed",):  # one step may have several of these
            repeat = self._repeats[self.step, size, parts] = (
                self._repeats[self.step, size, parts] + 1
            )
        shape = (size, parts, self.tokens.text_length)
        return self._batches.setdefault((*shape, rows, repeat), Batch(*shape, self.prompts, rows))

    def _active(self, layer: Layer) -> list[Placement]:
        """Return the processors that apply to the layer in this step and guidance branch."""
        self._not_yet_run = []
        if layer.kind != "cross" and skips_scores(layer.module):
            return []
        return [
            each
            for each in self._editors
            if layer in each.heads
            and each.covers(self.step, self.steps)
            and any(branch in each.branches for branch in self.batch.branches)
        ]

    def edits_now(self, layer: Layer) -> bool:
        return bool(self._active(layer))

    def may_skip(self, layer: Layer) -> bool:
        """Return whether the layer may skip attention, as in PAG or in an unregistered model."""
        if self._probed and not self._probed.failure:
            self.note("left alone the layers that make no attention call", layer)
            return True
        return "perturbed" in self.batch.parts

    def is_timed(self, layer: Layer) -> bool:
        return layer in self.sparse_layers

    def attend(self, layer: Layer, attention: AttentionInputs, parallel_config: Any) -> Tensor:
        """Return the layer's attention with all edits applied: (batch, heads, queries, dim)."""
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
        """Compute one attention call with the edits of all active processors, and return it."""
        stopwatch, given = Stopwatch(given.q.device), replace(given, checked=self._checked[layer])
        if self._probed:
            layout = probed_layout(layer, given, self.geometry, self._probed)
        else:
            tokens = (self.batch.tokens or self.tokens)._replace(text_length=self.batch.text_length)
            layout = described_layout(layer, given, self.geometry, tokens)
        if layout is None:
            return given.stock()
        if layout.geometry.flat:
            self.note("found no grid, so the picture's tokens count as one row", layer)
        a, extra_keys = with_key_mask(given), list[ExtraKeys]()
        if layout.order:
            a, extra_keys = to_token_order(a, layout.order)
        asked = {
            each: edits
            for each in self._active(layer)
            if layout.kind in each.processor.layer_kinds()
            and (edits := self._edits_of(each, layer, a, layout))
        }
        kernels = [each for each, edits in asked.items() for _ in all_of(Kernel, edits)]
        if len(kernels) > 1:
            raise kernel_clash(kernels[0], kernels[1], layer)
        if not kernels:
            asked = {each: edits for each, edits in asked.items() if not all_of(Correct, edits)}
        every_edit = [edit for edits in asked.values() for edit in edits]
        if asked:
            # An error in the edits of several processors cannot be laid on one of them.
            with error_field(next(iter(asked)).name if len(asked) == 1 else None):
                out, route, density = execute(a, [*every_edit, *extra_keys])
            out = from_token_order(out, layout.order, given.q.shape[2]) if layout.order else out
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

    def _edits_of(
        self, each: Placement, layer: Layer, a: AttentionInputs, layout: Layout
    ) -> list[Edit]:
        """Return one processor's edits for this call, limited to its heads and branches."""
        if each.processor.needs_grid and layout.geometry.flat:
            raise ModelError(
                f"{each.name} needs the picture's grid, and none was found in {layer.name}. "
                f"{self.stack.family.limits}",
                field=each.name,
            )
        chosen, here = each.heads[layer], range(a.heads.start, a.heads.stop)
        call = Call(
            attention=a,
            layer=self.stack.as_kind(layer, layout.kind),
            batch=self.batch.attended(len(a.q), a.row, layout.text.stop - layout.text.start),
            geometry=layout.geometry,
            picture=layout.picture,
            references=layout.references,
            text=layout.text,
            step=self.step,
            steps=self.steps,
            marks=self.batch.prompts.all_marks if self.batch.prompts else (),
            branches=each.branches,
            heads=[n for n, head in enumerate(here) if chosen is None or head in chosen],
            head_count=len(chosen) if chosen else layer.heads or a.q.shape[1],
            state=self.states[each],
            log=self.logs[each],
            _require=functools.partial(self.require_found, each),
        )
        call.log.was_asked = True
        with error_field(each.name):
            edits = checked(self._editors[each](call), call)
            return edits if call.covers_all else [scoped(edit, call) for edit in edits]

    def warn_of_idle_processors(self) -> None:
        """Warn of each processor that did nothing in this generation, and say why."""
        for each, log in self.logs.items():
            if not log.was_asked:
                in_time = any(each.covers(step, self.steps) for step in range(self.steps))
                missed = f"during={each.processor.during} covers none of the {self.steps} steps"
                reason = "its layers did not run" if in_time else missed
                log.warn(f"never active: {reason}")
            elif each.is_sparse and not log.steps and NO_KERNEL not in "".join(log.notes):
                reasons = "; ".join(note for note in log.notes if note.startswith("dense "))
                log.warn(f"no attention call was sparse ({reasons or 'it asked for no kernel'})")

    def report(self) -> Report:
        return Report(tuple(log.entry() for log in self.logs.values()), self.timing.speed())
