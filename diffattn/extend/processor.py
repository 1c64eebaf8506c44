"""The base classes of all processors."""

import contextlib
import inspect
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NoReturn

from diffattn.errors import SettingError
from diffattn.extend.settings import (
    Branches,
    Heads,
    LayerPattern,
    Layers,
    Settings,
    Window,
)
from diffattn.prompts import words

if TYPE_CHECKING:
    from torch import Tensor

    from diffattn.extend.call import Call
    from diffattn.extend.edits import Edit
    from diffattn.extend.evaluation import Evaluation, Stepped
    from diffattn.extend.forward_passes import Pass
    from diffattn.families.base import Family, Kind
    from diffattn.protocols import Pipeline


STEP_HOOKS = (
    "change_inputs",
    "before_step",
    "before_evaluation",
    "add_guidance",
    "change_prediction",
    "after_step",
)
GRADIENT_MEMORY = 20  # what a block keeps for a backward pass, in sizes of its keys


class Processor(Settings):
    """Subclass this to make a method: declare its settings as fields, and define `edits`.

    To act outside attention, override the six methods named in STEP_HOOKS. They run in that order,
    and every processor finishes one hook before the next hook begins. Their latents are (outputs,
    channels, frames, height, width).
    """

    during: Window = (0.0, 1.0)
    """Fractions of the run: active on step i of n when start ≤ i / n < stop."""
    layers: Layers | None = None
    """Block numbers, module names or globs. All layers by default."""

    is_method: ClassVar[bool] = True
    prompt_settings: ClassVar[tuple[str, ...]] = ()  # the settings that hold text for the encoder
    is_positive_only: ClassVar[bool] = False  # for methods that have no meaning in another branch
    needs_grid: ClassVar[bool] = False  # whether it needs the whole picture, and not a tile
    reads_step: ClassVar[bool] = False  # whether its edits always depend on `call.step`
    usual_depth: ClassVar[tuple[float, float]] = (0, 1)  # the blocks, if `layers` is None
    runs_side_passes: ClassVar[bool] = False  # so that a clash with a cache is found early
    takes_gradients: ClassVar[bool] = False  # so that offloading leaves room for them
    on_prompts_of: ClassVar[str] = ""  # the workflow whose own prompts it needs, if any
    joins_side_passes: ClassVar[bool] = False  # whether it edits all others' side passes too

    def edits(self, call: "Call") -> "Iterable[Edit]":
        """Yield the edits to make to one attention call."""
        if not any(map(self.defines, STEP_HOOKS)):
            raise NotImplementedError(f"{type(self).__name__} must define edits(call).")
        return ()

    def change_inputs(self, now: "Evaluation") -> "Pass":
        """Return the Pass that the denoiser runs in place of `now.inputs`, with the same batch."""
        return now.inputs

    def before_step(self, now: "Evaluation") -> "Tensor | None":
        """Return new latents to start this step from, or None to keep them. Runs once per step.

        Both the denoiser and the scheduler then work on the new latents.
        """
        return None

    def before_evaluation(self, now: "Evaluation") -> None:
        """Run any extra forward passes that `edits` needs. The denoiser's inputs are final here."""

    def add_guidance(self, now: "Evaluation", positive: "Tensor") -> "Tensor | None":
        """Return a term to add to the guided prediction, given the positive branch's, or None."""
        return None

    def change_prediction(self, now: "Evaluation", prediction: "Tensor") -> "Tensor":
        """Return the prediction that the pipeline is to get, in the shape of `prediction`."""
        return prediction

    def after_step(self, now: "Evaluation", stepped: "Stepped") -> "Tensor | None":
        """Return other latents in place of the scheduler's result, or None to keep it."""
        return None

    @classmethod
    def defines(cls, method: str) -> bool:
        """Return whether this class overrides the method of that name."""
        return getattr(cls, method) is not getattr(Processor, method)

    def start(self) -> Any:
        """Create the state of one generation, which comes back as `call.state`."""
        return None

    def holding(self, pipe: "Pipeline") -> contextlib.AbstractContextManager[None]:
        """Return a context manager for temporary changes to `pipe`. The default changes nothing.

        It is entered at the start of each pipeline call, before prompts are encoded, and left after
        it.
        """
        return contextlib.nullcontext()

    def drawn_prompts(self) -> Sequence[str]:
        """Return the prompts of any extra forward passes that draw part of the final picture.

        If there are any, all other processors edit those passes too, and seek their words in them.
        """
        return ()

    def rewrite(self, prompt: str) -> words.Marked:
        """Return the prompt's plain text and weighted spans, before the text encoder sees it."""
        return words.Marked(prompt)

    def is_due(self, step: int) -> bool:
        """Return whether to act in this step. Override it to skip steps within `during`."""
        return True

    def needs_steps(self) -> bool:
        """Return whether the edits depend on the step, so that a bare denoiser must be told it."""
        return self.reads_step or self.during != (0, 1) or self.defines("is_due")

    def kept_bytes(self, keys: float) -> float:
        """Estimate the memory that it keeps on the device, by which jobs choose their offloading.

        `keys` is the size in bytes of one picture's keys, summed over all layers.
        """
        depth = self.usual_depth[1] if self.layers is None else 1
        return GRADIENT_MEMORY * depth * keys if self.takes_gradients else 0

    def layer_kinds(self) -> "Sequence[Kind]":
        """Return the kinds of attention that this processor applies to."""
        return ("self", "cross", "joint")

    def required_words(self) -> Sequence[words.Word]:
        """Return the words that a prompt must have. By default, all that `call.find` is given."""
        return ()

    def unmet_requirement(self, family: "Family") -> str | None:
        """Return why this cannot work on the family, as in "needs a video model", or None."""
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise taken_for_attn_processor(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # diffusers asks for an attention processor's class before it replaces any. That is the only
        # moment at which the model's own, which may hold weights, can still be saved.
        caller = getattr(inspect.currentframe(), "f_back", None)
        for frame in (caller, caller and caller.f_back):
            if frame and frame.f_code.co_name in ("set_attn_processor", "set_processor"):
                raise taken_for_attn_processor(self)
        return type(self)

    def required_kernel(self) -> Literal["dense", "own", "another's"] | None:
        """Return the kernel needed: "dense", its "own" sparse one, "another's", or None for any."""
        return None


class SelectiveProcessor(Processor):
    """Subclass this for a method that can be limited to some heads and one guidance branch."""

    heads: Heads | dict[LayerPattern, Heads] | None = None
    """Head numbers, or a table of them by layer. All heads by default."""
    branch: Branches = "positive"
    """The guidance branch: positive, negative or both."""


def taken_for_attn_processor(processor: Processor) -> SettingError:
    """Return the error for a Processor that was given to diffusers' `set_attn_processor`."""
    name = type(processor).__name__
    return SettingError(
        f"{name} edits what a model's own attention processors do, and cannot replace them. Write "
        f"diffattn.attach(pipe, {name}(...)), or "
        f"model.set_attn_processor(diffattn.attn_processors(pipe, {name}(...)))."
    )
