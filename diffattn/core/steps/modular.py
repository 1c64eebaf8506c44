"""Reading the arguments, steps and guidance branches of modular pipelines and guiders."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from diffattn import compat
from diffattn.errors import ModelError
from diffattn.families.base import Part
from diffattn.hooks import around
from diffattn.prompts.encoding import PROMPT_ARGUMENT
from diffattn.protocols import Pipeline


def progress_owners(pipe: Pipeline) -> list[Any]:
    """Return the objects whose `progress_bar` a call of the pipeline shows."""
    owners = compat.modular_blocks(pipe) if compat.is_modular(pipe) else [pipe]
    return [each for each in owners if hasattr(each, "progress_bar")]


def modular_arguments(pipe: Pipeline, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a modular call's inputs by name, from its keywords, its state and the defaults."""
    defaults = {name: x for name, x in pipe.default_call_parameters.items() if name}
    state = given["state"].values if given["state"] else {}
    # An earlier pipeline's prompt tells where the words lie in its embeddings.
    inherited = {k: x for k, x in state.items() if k in defaults or PROMPT_ARGUMENT.fullmatch(k)}
    return defaults | inherited | given["kwargs"]


def modular_keywords(
    pipe: Pipeline, given: Mapping[str, Any], arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the keywords of the `given` call, with its prompts replaced from `arguments`."""
    known = pipe.default_call_parameters
    prompts = {k: x for k, x in arguments.items() if PROMPT_ARGUMENT.fullmatch(k) and k in known}
    return {k: x for k, x in given["kwargs"].items() if not PROMPT_ARGUMENT.fullmatch(k)} | {
        k: x for k, x in prompts.items() if x is not None or k in given["kwargs"]
    }


class GuidedBranches:
    """Follows a pipeline's guiders, to tell the guidance branch of each forward pass."""

    def __init__(self, guiders: Sequence[Any], on_step: Callable[[int, int], None]) -> None:
        self._guiders, self._on_step = guiders, on_step
        self._prepared: dict[str, Part] = {}  # two guiders may share a branch
        self._taken = 0

    def install(self, undo: contextlib.ExitStack) -> None:
        for guider in {id(each): each for each in self._guiders}.values():
            undo.enter_context(around(guider, "set_state", self._set_state))
            for name in compat.GUIDER_BATCHES:
                undo.enter_context(around(guider, name, self._prepare))

    def take(self) -> Part | None:
        """Advance to the guider's next guidance branch and return it, or None without a guider."""
        if not self._prepared:
            return None
        if self._taken == len(self._prepared):
            raise ModelError(
                "The denoiser runs more often than its guider has branches, so their order is "
                "unknown. Attach to the denoiser instead, and call set_step."
            )
        self._taken += 1
        return list(self._prepared.values())[self._taken - 1]

    def _set_state(self, set_state: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(set_state).bind(*args, **kwargs).arguments
        self._on_step(given["step"], given["num_inference_steps"])
        return set_state(*args, **kwargs)

    def _prepare(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._taken:
            self._prepared, self._taken = {}, 0
        given = inspect.signature(prepare).bind(*args, **kwargs).arguments
        # The text decides: a guider that only perturbs gives that branch the negative prompt.
        name, is_negative = given["identifier"], given["tuple_index"] == 1
        part: Part = "positive" if name == "pred_cond" else "perturbed"
        self._prepared.setdefault(name, "negative" if is_negative else part)
        return prepare(*args, **kwargs)
