"""The stable names for a processor or workflow of your own. See docs/guide/extending.md."""

from diffattn.core.vocabulary.call import Call
from diffattn.core.vocabulary.edits import (
    Bias,
    Edit,
    ExtraKeys,
    Gain,
    Inputs,
    Observe,
    Output,
    Scale,
    Weight,
)
from diffattn.core.vocabulary.evaluation import Evaluation, Stepped
from diffattn.core.vocabulary.passes import Pass
from diffattn.core.vocabulary.processor import Processor, SelectiveProcessor
from diffattn.core.vocabulary.settings import Word
from diffattn.workflows.base import Workflow, WorkflowOutput

__all__ = [
    "Bias",
    "Call",
    "Edit",
    "Evaluation",
    "ExtraKeys",
    "Gain",
    "Inputs",
    "Observe",
    "Outcome",
    "Output",
    "Pass",
    "Processor",
    "Scale",
    "SelectiveProcessor",
    "Stepped",
    "Weight",
    "Word",
    "Workflow",
    "WorkflowOutput",
]

Outcome = WorkflowOutput  # its earlier name
