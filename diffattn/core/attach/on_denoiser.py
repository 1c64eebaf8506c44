"""Attaching to a bare denoiser, for people who run their own loop."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

from diffattn.compat import uncompiled
from diffattn.core.attach.attachment import Attachment
from diffattn.core.generation.generation import Generation
from diffattn.core.generation.stack import BOTH, Stack
from diffattn.errors import PromptError, SettingError
from diffattn.extend import Processor
from diffattn.families.base import Branch
from diffattn.hooks import before_forward, inputs_of
from diffattn.protocols import Denoiser


class OnDenoiser(Attachment):
    def __init__(self, model: Denoiser, processors: Sequence[Processor], install: bool) -> None:
        super().__init__(Stack({"model": model}, processors))
        for each in self._stack.placements:
            if each.has_step_hooks:
                raise SettingError(
                    f"{each.name} works with the text encoder or the scheduler, which a bare "
                    "denoiser does not have. Attach to the pipeline."
                )
            if each.rewrites or any(
                isinstance(word, str) for word in each.processor.required_words()
            ):
                raise PromptError(
                    f"{each.name} needs the prompt's text, which a bare denoiser never sees. "
                    "Attach to the pipeline, or name words by their token positions."
                )
        self._branches: tuple[Branch, ...] | None = None
        self._is_attached = True
        self._undo.callback(setattr, self, "_is_attached", False)
        if install:
            self._install(self._undo)
        self._is_installed = install

        # The hook lives only as long as something, a wrapped processor included, refers to us.
        evaluate = weakref.WeakMethod(self._evaluate)

        def hook(*inputs: Any) -> None:
            if method := evaluate():
                method(*inputs)

        hooks = contextlib.ExitStack()
        hooks.enter_context(before_forward(model, hook))
        self._undo.callback(weakref.finalize(self, hooks.close))

    def set_step(self, step: int, steps: int, branches: Sequence[Branch] = ("positive",)) -> None:
        if not 0 <= step < steps or not branches or not set(branches) <= set(BOTH):
            raise SettingError(
                "set_step needs 0 <= step < steps, and branches out of 'positive' and 'negative'; "
                f"got {step}, {steps} and {branches!r}."
            )
        latest = self._latest if self._branches else None
        if latest is None or step < latest.step or steps != latest.steps:
            latest = self._latest = Generation(self._stack)
        latest.step, latest.steps, self._branches = step, steps, tuple(branches)

    def _is_live(self) -> bool:
        return self._is_attached

    def _evaluate(self, model: Denoiser, args: Any, kwargs: Any) -> None:
        is_unused = not self._is_installed and self._displaced() == self._stack.edited_layers()
        if is_unused or model is not self._stack.denoisers["model"]:  # a shallow copy has the hook
            return
        self._check_in_place()
        if self._branches is None or self._latest is None:  # each evaluation stands alone
            for each in self._stack.placements:
                if each.processor.during != (0, 1) or "positive" not in each.branches:
                    raise SettingError(
                        f"{each.name} depends on the step or branch, which a bare denoiser does "
                        "not know. Call set_step(step, steps, branches) before each evaluation."
                    )
            self._latest = Generation(self._stack)
        inputs = inputs_of(model, args, kwargs)
        self._latest.begin_evaluation(model, inputs, self._branches or ("positive",))


class AttnProcessors(dict[str, Any]):
    """A dict for `set_attn_processor` that also has an Attachment's `set_step` and `report`."""

    def __init__(self, attachment: OnDenoiser) -> None:
        stack = attachment._stack
        for path, module in uncompiled(stack.denoisers["model"]).named_modules():
            if hasattr(module, "processor"):
                self[f"{path}.processor"] = module.processor
        for layer in stack.edited_layers():
            self[f"{layer.path}.processor"] = attachment._wrapped(layer)
        self.set_step, self.report = attachment.set_step, attachment.report
