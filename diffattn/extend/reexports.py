"""Names from outside this folder that a method needs. None of them imports torch."""
# ruff: noqa: F401

from diffattn.errors import ModelError, PromptError, SettingError
from diffattn.prompts.markup import parse as parse_markup
from diffattn.prompts.markup_checks import Grammar
from diffattn.prompts.words import EVERY_WORD, MAX_WEIGHT, Marked, Target, Weighting
