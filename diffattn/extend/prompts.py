"""The parts of `diffattn.prompts` that a method needs to find words and to read their weights."""

from diffattn.prompts.markup import parse as parse_markup
from diffattn.prompts.screening import Grammar
from diffattn.prompts.words import EVERY_WORD, MAX_WEIGHT, Marked, Target, Weighting

__all__ = ["EVERY_WORD", "MAX_WEIGHT", "Grammar", "Marked", "Target", "Weighting", "parse_markup"]
