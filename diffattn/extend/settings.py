"""Typed settings, which processors, workflows and recipes declare as fields."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeVar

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

from diffattn.errors import DiffAttnError, SettingError, suggest
from diffattn.prompts import words

if TYPE_CHECKING:
    from diffattn.compat import ModelMetaclass

    # With pydantic's own metaclass, a type checker lets each subclass take keywords alone.
    class _Metaclass(ModelMetaclass): ...
else:
    _Metaclass = type(BaseModel)


def _listed(value: Any) -> Any:
    return (value,) if isinstance(value, str | int | Settings) else value


def _numbered(value: Any) -> Any:
    """Return a whole number that came as text, as from a command line, as an int."""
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
    """Return the token positions that "@5" or "@5+6" names, and any other word as it is."""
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


class Settings(BaseModel, metaclass=_Metaclass):
    """Holds typed, frozen settings, and raises a SettingError that names the one at fault."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        str_min_length=0,  # makes pydantic refuse what is not Unicode, such as stray bytes
        use_attribute_docstrings=True,
    )
    is_method: ClassVar[bool] = False  # whether the `field` of an error starts with the class name

    # The settings that can be given by position. By default the first that is required.
    positional_settings: ClassVar[tuple[str, ...]] = ()

    def __init__(self, /, *values: Any, **settings: Any) -> None:
        cls = type(self)
        required = [name for name, field in cls.model_fields.items() if field.is_required()]
        names = cls.positional_settings or required[:1]
        if len(values) > len(names):
            allowed = f"only {' and '.join(map(repr, names))}" if names else "no setting"
            raise SettingError(f"{cls.__name__} takes {allowed} by position. Write name=value.")
        for name, value in zip(names, values, strict=False):
            if name in settings:
                raise SettingError(f"{cls.__name__} is given {name!r} twice. Keep one.")
            settings[name] = value
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise self._reworded(error) from None
        except UnicodeEncodeError as error:  # pydantic cannot even quote such text
            raise SettingError(f"{error.object!a} That text is not unicode.") from None

    @classmethod
    def from_settings(cls, settings: Mapping[Any, Any]) -> Self:
        """Build an instance from an untrusted mapping, whose keys need not be strings."""
        return cls(**{str(name): value for name, value in settings.items()})

    @classmethod
    def _reworded(cls, error: ValidationError) -> SettingError:
        """Return pydantic's first error as a one-sentence SettingError that names the setting."""
        # An unknown name comes first: it is often why another setting is missing.
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        owner, name = cls.__name__, ".".join(map(str, problem["loc"][:1]))
        path = [owner] * cls.is_method + [name] * (name in cls.model_fields)
        field, cause = ".".join(path) or None, problem.get("ctx", {}).get("error")
        # A method inside a setting says more than that setting's name, and a lora's key says less.
        if (
            isinstance(cause, DiffAttnError)
            and cause.field
            and (not name or cause.field[0].isupper())
        ):
            field = cause.field
        if problem["type"] == "extra_forbidden":
            message = f"{owner} has no setting {name!r}. {suggest(name, cls.model_fields, 16)}"
        elif problem["type"] == "missing" and len(problem["loc"]) == 1:
            message = f"{owner} needs the setting {name!r}."
        elif isinstance(cause, SettingError):
            message = str(cause)
        else:
            why = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            message = (
                f"{owner} cannot take {problem['input']!r} for {name or 'its settings'}: {why}."
            )
        return SettingError(message, field)


S = TypeVar("S", bound=Settings)


def given(settings: Settings) -> dict[str, Any]:
    """Return the settings that were stated, and not left to their defaults, by name."""
    return {name: getattr(settings, name) for name in settings.model_fields_set}


def changed(settings: S, /, **changes: Any) -> S:
    """Return a copy with these settings changed, checked anew."""
    return settings.from_settings(given(settings) | changes)
