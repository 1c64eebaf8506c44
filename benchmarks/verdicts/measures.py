"""What is measured for each method, and why some methods get no verdict."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from benchmarks.verdicts import editing, layout, resolution, sparse, subjects, words
from benchmarks.verdicts.results import Scores
from benchmarks.verdicts.trials import Bed

PLAIN = "plain"  # stands for a method's name where a model is measured alone
MODELS = {name: f"demo:{name}" for name in ("flux", "unet", "dit", "video")} | {"vjepa": "V-JEPA 2"}


class Measure(NamedTuple):
    method: str
    scores: Callable[[Any, Bed], Iterable[Scores]]
    pairs: int
    model: str
    also: str = ""  # the other models that --model may choose


# They run in this order. A method's first measure gives its verdict.
MEASURES = [
    Measure(PLAIN, words.fairness, 96, "flux"),
    Measure("HighResolution", resolution.enlarged, 48, "flux", "unet dit"),
    Measure("DeLeak", words.kept_apart_harmlessly, 96, "flux", "unet"),
    Measure("DeLeak", words.kept_apart_harmlessly, 96, "dit"),
    Measure("Reweight", words.reweighted, 96, "dit", "flux unet video"),
    Measure("Emphasis", words.emphasised, 96, "unet", "flux dit"),
    Measure("NAG", words.negated, 96, "flux", "unet"),
    Measure("NAG", words.negated, 96, "dit"),
    Measure("Regions", layout.bound, 96, "dit", "flux unet video"),
    Measure("RegionalPrompts", layout.prompted, 64, "unet", "flux dit video"),
    Measure("EntropyScale", resolution.larger_and_smaller, 48, "dit", "flux unet"),
    Measure("PromptToPrompt", editing.edited, 96, "unet", "flux dit"),
    Measure("Inpaint", editing.inpainted, 48, "unet", "flux dit"),
    Measure("Maps", words.mapped, 48, "unet", "flux dit"),
    Measure("Piecewise", sparse.on_vjepa, 16, "vjepa"),
    Measure(PLAIN, words.accuracy, 96, "unet"),
    Measure(PLAIN, words.accuracy, 96, "dit"),
    Measure(PLAIN, words.accuracy, 48, "video"),
    Measure("JEDI", words.kept_apart, 32, "flux", "unet"),
    Measure("JEDI", words.kept_apart, 32, "dit"),
    Measure("OptiPrune", words.kept_apart, 16, "unet", "flux dit"),
    Measure("SecondPass", resolution.redrawn, 24, "flux", "unet dit"),
    Measure("SocialDirector", layout.directed, 48, "video"),
    Measure("RASG", editing.inpainted, 48, "unet"),
    Measure("AnomalyDiffusion", editing.painted, 48, "unet", "flux dit"),
    Measure("IRDiffusion", subjects.referenced, 32, "dit", "flux unet"),
    Measure("Cast", subjects.cast, 24, "dit", "flux unet"),
    Measure("Multiview", layout.viewed, 16, "dit", "flux unet"),
    Measure("Rollout", words.mapped, 24, "dit", "flux"),
    Measure("Rectified", sparse.on_vjepa, 16, "vjepa"),
    Measure("Delta", sparse.on_vjepa, 16, "vjepa"),
    Measure("BlockThreshold", sparse.on_vjepa, 16, "vjepa"),
    Measure("TopTheta", sparse.on_vjepa, 16, "vjepa"),
    Measure("TokenPrune", sparse.in_generations, 24, "unet"),
    Measure("TokenPrune", sparse.on_vjepa, 16, "vjepa"),
    Measure("Rettention", sparse.in_generations, 16, "video"),
    Measure("SLA", sparse.in_generations, 16, "video"),
]

# Each completes "It is not testable on the bundled models, because".
NOT_TESTABLE = {
    "DPL": "it repairs attention that strays in photographs, and they draw only flat shapes",
    "InContextBrush": "it needs FLUX.1 Fill, which has learned to copy one part of a picture",
    "Insert": "it needs FLUX.1 Fill, which has learned to copy one part of a picture",
    "PAIntA": "it keeps a hole from copying its surroundings, and theirs are an empty ground",
    "ReHyAt": "its authors fine-tune the whole model to do without later frames",
    "Story": "it needs a trained text encoder that carries a subject's looks through a long prompt",
    "Views": "it aligns the surfaces of a solid object, and they draw only flat shapes",
}
# Each completes "It gets no verdict, because it is".
NO_VERDICT = {
    "BlockSparse": "the baseline of the other sparse methods",
    "Entropy": "a probe that records attention",
    "HeadScale": "a probe that shows what a head does",
    "LogQuantize": "a probe that simulates a loss of precision",
}
