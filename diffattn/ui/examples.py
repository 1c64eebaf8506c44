"""Worked examples on the bundled models. The seeds are chosen to show each effect clearly."""

from PIL import Image, ImageDraw

from diffattn.processors.layout.regions import Regions
from diffattn.processors.scaling.entropy_scale import EntropyScale
from diffattn.processors.sparse.piecewise import Piecewise
from diffattn.processors.words.reweight import Reweight
from diffattn.recipe.model import Recipe
from diffattn.workflows.editing.prompt_to_prompt import PromptToPrompt
from diffattn.workflows.inpaint import Inpaint

_PROMPT = "a red circle and a blue square"
_SPARSE = Piecewise(density=0.25, min_tokens=0)
_TO_GREEN = PromptToPrompt(
    "a green circle and a blue square", cross_attention=1, self_attention=1, weights={"green": 2}
)
_CORNERS = {"red circle": (0.5, 0.5, 1, 1), "blue square": (0, 0, 0.5, 0.5)}


def _rectangle(box: tuple[int, int, int, int], colour: str, ground: str) -> Image.Image:
    picture = Image.new("RGB", (48, 48), ground)
    ImageDraw.Draw(picture).rectangle(box, colour)
    return picture


EXAMPLES = {
    "Stack two": Recipe(prompt=_PROMPT, seed=2, processors=(Reweight({"red": 2}), _SPARSE)),
    "Remove a word": Recipe(prompt="a (yellow cross:0) and a green circle", seed=0),
    "Another size": Recipe(prompt=_PROMPT, seed=4, size=(72, 72), processors=(EntropyScale(),)),
    "Regions": Recipe(prompt=_PROMPT, seed=2, processors=(Regions(_CORNERS),)),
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
    "Sparse video": Recipe(
        model="demo:video",
        prompt="a red circle moving left and a blue square moving up",
        seed=0,
        processors=(_SPARSE,),
    ),
}
