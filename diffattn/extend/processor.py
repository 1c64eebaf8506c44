"""The base classes of all processors."""

import contextlib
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
    from diffattn.extend.passes import Pass
    from diffattn.families.base import Family, Kind
    from diffattn.protocols import Pipeline


STEP_HOOKS = (
    "change_inputs",
    "before_step",
    "before_evaluation",
    "change_prediction",
    "after_step",
)


class Processor(Settings):
    """A method: settings declared as fields, and `edits`, which says what to do to attention.

    What is not one attention call goes in the five STEP_HOOKS, which run in that order, each
    for all processors before the next. Latents are (outputs, channels, frames, height, width).
    """

    during: Window = (0.0, 1.0)
    """Fractions of the run: active on step i of n when start ≤ i / n < stop."""
    layers: Layers | None = None
    """Block numbers, module names or globs. All layers by default."""

    prompt_settings: ClassVar[tuple[str, ...]] = ()  # those that hold text for the encoder
    is_positive_only: ClassVar[bool] = False  # for methods that have no meaning in another branch
    needs_grid: ClassVar[bool] = False  # of the whole picture, so that a tile will not do
    usual_depth: ClassVar[tuple[float, float]] = (0, 1)  # of the blocks, where `layers` is None
    runs_side_passes: ClassVar[bool] = False  # so that a clash with a cache is found early
    on_prompts_of: ClassVar[str] = ""  # a workflow, if it has a meaning only with that one's text
    joins_side_passes: ClassVar[bool] = False  # of all others, as if it were part of the model

    def edits(self, call: "Call") -> "Iterable[Edit]":
        """Describe the edits for one attention call."""
        if not any(map(self.defines, STEP_HOOKS)):
            raise NotImplementedError(f"{type(self).__name__} must define edits(call).")
        return ()

    def change_inputs(self, now: "Evaluation") -> "Pass":
        """What the denoiser is to be given in place of `now.inputs`, with the same rows."""
        return now.inputs

    def before_step(self, now: "Evaluation") -> "Tensor | None":
        """Once in each step: other latents, for the denoiser and the scheduler alike."""
        return None

    def before_evaluation(self, now: "Evaluation") -> None:
        """The inputs are final, so this is the place for side passes that `edits` draws on."""

    def change_prediction(self, now: "Evaluation", prediction: "Tensor") -> "Tensor":
        """What the pipeline is to get from this evaluation, in the form of `now.run`'s result."""
        return prediction

    def after_step(self, now: "Evaluation", stepped: "Stepped") -> "Tensor | None":
        """Other latents in place of the scheduler's result."""
        return None

    @classmethod
    def defines(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Processor, method)

    def start(self) -> Any:
        """Create the state of one generation, which comes back as `call.state`."""
        return None

    def holding(self, pipe: "Pipeline") -> contextlib.AbstractContextManager[None]:
        """Entered around each call of the pipeline, before its prompts are encoded."""
        return contextlib.nullcontext()

    def drawn_prompts(self) -> Sequence[str]:
        """The prompts with which its side passes draw parts of the picture, if they do.

        All other processors then edit those passes as the pipeline's own, and find words there.
        """
        return ()

    def rewrite(self, prompt: str) -> words.Marked:
        """Read markup from a prompt before the text encoder sees it."""
        return words.Marked(prompt)

    def is_due(self, step: int) -> bool:
        """Whether it has anything to do in this step of `during`."""
        return True

    def layer_kinds(self) -> "Sequence[Kind]":
        """The kinds of attention that it applies to."""
        return ("self", "cross", "joint")

    def required_words(self) -> Sequence[words.Word]:
        """Words that are looked up, and reported if missing, before denoising starts."""
        return ()

    def unmet_requirement(self, family: "Family") -> str | None:
        """Why it cannot work on this family, as in "needs a video model". None if it can."""
        return None

    misfit = unmet_requirement  # its earlier name

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if own := vars(cls).get("unmet_requirement", vars(cls).get("misfit")):
            cls.unmet_requirement = cls.misfit = own  # type: ignore[method-assign]

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise taken_for_attn_processor(self)

    def required_kernel(self) -> Literal["dense", "own", "another's"] | None:
        """Which kernel it needs, if it minds, so that clashes are found early."""
        return None


class SelectiveProcessor(Processor):
    """A processor that can also be limited to some heads and one guidance branch."""

    heads: Heads | dict[LayerPattern, Heads] | None = None
    """Head numbers, or a table of them by layer. All heads by default."""
    branch: Branches = "positive"
    """The guidance branch: positive, negative or both."""


def taken_for_attn_processor(processor: Processor) -> SettingError:
    name = type(processor).__name__
    return SettingError(
        f"{name} edits what a model's own attention processors do, and set_attn_processor has "
        f"replaced those. Load the model again, and write diffattn.attach(pipe, {name}(...)), or "
        f"model.set_attn_processor(diffattn.attn_processors(model, {name}(...)))."
    )
