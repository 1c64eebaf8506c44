"""Every error that a user can cause, and the wording that they share."""

import contextlib
import difflib
import warnings
from collections.abc import Iterable, Iterator

_RAISED_IN = "This was raised in the method"


class DiffAttnError(Exception):
    """A mistake in settings, prompt or model. The message names the cause and the remedy."""

    def __init__(self, message: str = "", field: str | None = None) -> None:
        """`field` names what is at fault: a recipe's `steps`, `DeLeak`, or `DeLeak.strength`."""
        super().__init__(message)
        self.field = field


class SettingError(DiffAttnError, ValueError):
    """A setting or argument is out of range, unknown, or in conflict with another."""


class PromptError(DiffAttnError, ValueError):
    """A word cannot be found in the prompt, or the prompt's markup cannot be used."""


class ModelError(DiffAttnError):
    """A model cannot be loaded, or its attention cannot be reached."""


@contextlib.contextmanager
def error_field(field: str | None) -> Iterator[None]:
    """Give this `field` to any DiffAttnError that leaves the context without one.

    If it is a method's name, any error that does not name its method yet gets a note that does.
    """
    try:
        yield
    except Exception as error:
        is_named = any(note.startswith(_RAISED_IN) for note in getattr(error, "__notes__", ()))
        if isinstance(error, DiffAttnError):
            error.field = error.field or field
            is_named |= str(error.field).partition(".")[0] in str(error)
        if field and field[0].isupper() and not is_named:
            error.add_note(f"{_RAISED_IN} {field.partition('.')[0]}.")
        raise


def refuse_if(is_strict: bool, error: DiffAttnError) -> None:
    """Raise an error that a recipe's `strict` governs, or else give it as a warning."""
    if is_strict:
        raise type(error)(f"{error} To go on anyway, turn `strict` off (--no-strict).", error.field)
    warnings.warn(str(error), stacklevel=3)


def suggest(wanted: str, known: Iterable[str], most: int = 8) -> str:
    """Return a sentence with the near matches of `wanted`, or else up to `most` of the choices."""
    names = list(dict.fromkeys(known))
    if near := difflib.get_close_matches(wanted.lower(), names, n=3):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return f"Choose from {', '.join(map(repr, names[:most]))}{more}." if names else ""
