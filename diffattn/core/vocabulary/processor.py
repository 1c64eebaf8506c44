"""The base class of all processors, and the types of their settings."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PositiveInt,
    ValidationError,
)

from diffattn.core.prompts import words
from diffattn.errors import SettingError, suggest

if TYPE_CHECKING:
    from torch import Tensor

    from diffattn.core.vocabulary.call import Call
    from diffattn.core.vocabulary.edits import Edit
    from diffattn.core.vocabulary.evaluation import Evaluation, Stepped
    from diffattn.core.vocabulary.passes import Pass
    from diffattn.families.base import Family, Kind


def _listed(value: Any) -> Any:
    return (value,) if isinstance(value, str | int | Settings) else value


def _numbered(value: Any) -> Any:
    """Command lines and JSON keys carry numbers as text."""
    return int(value) if isinstance(value, str) and re.fullmatch(r"-?\d+", value) else value


def _ordered(window: tuple[float, float]) -> tuple[float, float]:
    if window[0] > window[1]:
        raise ValueError("the start must not come after the stop")
    return window


def _word(word: words.Word) -> words.Word:
    if word == () or (isinstance(word, str) and not word.strip()):
        raise ValueError("a word must not be empty")
    return word


def _positions(word: Any) -> Any:
    """Token positions as text, for command lines and JSON keys: @5, or @5+6 for two."""
    if not (isinstance(word, str) and re.fullmatch(r"@\d{1,9}(\+\d{1,9})*", word)):
        return word
    numbers = tuple(map(int, word[1:].split("+")))
    return numbers if len(numbers) > 1 else numbers[0]


def _word_as_text(word: words.Word) -> str:
    return word if isinstance(word, str) else "@" + "+".join(map(str, _listed(word)))


def _width_and_height(value: Any) -> Any:
    if isinstance(value, str):
        if not (match := re.fullmatch(r"(\d+)(?:\s*[xX×]\s*(\d+))?", value.strip())):
            raise ValueError("it should be WIDTHxHEIGHT in pixels, such as 768x512")
        return match[1], match[2] or match[1]
    return (value, value) if isinstance(value, int) else value


Size = Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_width_and_height)]
OneOrMore = BeforeValidator(_listed)
Fraction = Annotated[float, Field(ge=0, le=1)]
Window = Annotated[tuple[Fraction, Fraction], AfterValidator(_ordered)]
Word = Annotated[
    words.Word,
    BeforeValidator(_positions),
    AfterValidator(_word),
    PlainSerializer(_word_as_text, when_used="json"),
]
LayerPattern = Annotated[int | str, BeforeValidator(_numbered)]
Layers = Annotated[tuple[LayerPattern, ...], OneOrMore, Field(min_length=1)]
Heads = Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(min_length=1), OneOrMore]
Branches = Literal["positive", "negative", "both"]


class Settings(BaseModel):
    """Typed, frozen settings whose errors name the setting and its near matches."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        str_min_length=0,  # makes pydantic refuse what is not Unicode, such as stray bytes
        use_attribute_docstrings=True,
    )

    # Each setting that was added after the first release, with the value that does as before.
    _added_later: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise SettingError(self._explain(error)) from None
        except UnicodeEncodeError as error:  # pydantic cannot even quote such text
            raise SettingError(f"{error.object!a} That text is not unicode.") from None

    @classmethod
    def from_settings(cls, settings: Mapping[Any, Any]) -> Self:
        """Build from untrusted names and values, so that a missing one is a SettingError too."""
        built = cls.__new__(cls)
        Settings.__init__(built, **{str(name): value for name, value in settings.items()})
        # Stored settings are complete but for nulls, so what they lack did not exist then.
        absent = cls.model_fields.keys() - built.model_fields_set
        lacking = {name for name in absent if cls.model_fields[name].default is not None}
        if lacking <= cls._added_later.keys():
            vars(built).update({name: cls._added_later[name] for name in lacking})
        return built

    @classmethod
    def _explain(cls, error: ValidationError) -> str:
        # An unknown name comes first: it is often why another setting is missing.
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        name = ".".join(map(str, problem["loc"][:1]))
        if problem["type"] == "extra_forbidden":
            return f"{cls.__name__} has no setting {name!r}. {suggest(name, cls.model_fields, 16)}"
        if problem["type"] == "missing" and len(problem["loc"]) == 1:
            return f"{cls.__name__} needs the setting {name!r}."
        if isinstance(cause := problem.get("ctx", {}).get("error"), SettingError):
            return str(cause)
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        place = name or "its settings"
        return f"{cls.__name__} cannot take {problem['input']!r} for {place}: {reason}."


def as_given(method: Settings) -> dict[str, Any]:
    """Its settings by name, without those that it lacked because it was stored before they were."""
    unset = method._added_later.keys() - method.model_fields_set
    lacked = {name for name in unset if getattr(method, name) == method._added_later[name]}
    return {name: value for name, value in vars(method).items() if name not in lacked}


STEERING_HOOKS = ("change_inputs", "before_step", "before_evaluation", "after_step")


class Processor(Settings):
    """A method: settings declared as fields, and `edits`, which says what to do to attention.

    What is not one attention call goes in the four STEERING_HOOKS, which run in that order, each
    for all processors before the next. Latents are (outputs, channels, frames, height, width).
    """

    during: Window = (0.0, 1.0)
    """Fractions of the run: active on step i of n when start ≤ i / n < stop."""
    layers: Layers | None = None
    """Block numbers, module names or globs. All layers by default."""

    is_positive_only: ClassVar[bool] = False  # for methods that have no meaning in another branch
    usual_depth: ClassVar[tuple[float, float]] = (0, 1)  # of the blocks, where `layers` is None

    def edits(self, call: "Call") -> "Iterable[Edit]":
        """Describe the edits for one attention call."""
        if not any(map(self.defines, STEERING_HOOKS)):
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

    def after_step(self, now: "Evaluation", stepped: "Stepped") -> "Tensor | None":
        """Other latents in place of the scheduler's result."""
        return None

    @classmethod
    def defines(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Processor, method)

    def start(self) -> Any:
        """Create the state of one generation, which comes back as `call.state`."""
        return None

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

    def misfit(self, family: "Family") -> str | None:
        """What else it needs of a model, if this family lacks that."""
        return None

    def required_kernel(self) -> Literal["dense", "own", "another's"] | None:
        """Which kernel it needs, if it minds, so that clashes are found early."""
        return None


class SelectiveProcessor(Processor):
    """A processor that can also be limited to some heads and one guidance branch."""

    heads: Heads | dict[LayerPattern, Heads] | None = None
    """Head numbers, or a table of them by layer. All heads by default."""
    branch: Branches = "positive"
    """The guidance branch: positive, negative or both."""
