"""Worked examples on the bundled models. The seeds are chosen to show each effect clearly."""

from PIL import Image, ImageDraw

from diffattn.processors.layout.regions import Regions
from diffattn.processors.scaling.high_resolution import HighResolution
from diffattn.processors.sparse.piecewise import Piecewise
from diffattn.processors.words.deleak import DeLeak
from diffattn.recipe.model import Recipe
from diffattn.workflows.editing.prompt_to_prompt import PromptToPrompt
from diffattn.workflows.inpaint import Inpaint

_PROMPT = "a red circle and a blue square"
_SUBJECTS = ("red square", "yellow circle", "blue cross")
_LARGER = HighResolution(method="interleave", until=1, entropy=True)
_TO_GREEN = PromptToPrompt(
    "a green circle and a blue square", cross_attention=1, self_attention=1, weights={"green": 2}
)
_CORNERS = Regions({"red circle": (0.5, 0.5, 1, 1), "blue square": (0, 0, 0.5, 0.5)})


def _rectangle(box: tuple[int, int, int, int], colour: str, ground: str) -> Image.Image:
    picture = Image.new("RGB", (48, 48), ground)
    ImageDraw.Draw(picture).rectangle(box, colour)
    return picture


# The page starts with the first. It has no card, which could refuse a visitor's own prompt.
EXAMPLES = {
    "Remove a word": Recipe(prompt="a (yellow cross:0) and a green circle", seed=0),
    "Keep apart": Recipe(
        prompt=" ".join(_SUBJECTS), seed=2, processors=(DeLeak(_SUBJECTS, preset="compact"),)
    ),
    "Twice the size": Recipe(prompt=_PROMPT, seed=1, size=(96, 96), processors=(_LARGER,)),
    "Regions": Recipe(prompt=_PROMPT, seed=2, processors=(_CORNERS,)),
    "Stack two": Recipe(prompt=_PROMPT, seed=1, size=(96, 96), processors=(_LARGER, _CORNERS)),
    "Inpaint": Recipe.from_settings(
        {
            "model": "demo:unet",
            "prompt": "a red circle",
            "seed": 2,
            "steps": 8,
            "workflow": Inpaint(),
            "image": _rectangle((29, 29, 42, 42), "#1a40ff", "#0d0d0d"),
            "mask": _rectangle((4, 4, 23, 23), "white", "black"),
        }
    ),
    "Edit": Recipe(prompt=_PROMPT, seed=2, workflow=_TO_GREEN),
    "Faster video": Recipe(
        model="demo:video-large",
        prompt="a red circle moving left",
        seed=1,
        processors=(Piecewise(),),
    ),
}
