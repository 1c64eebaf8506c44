"""The layout of --help: each command's examples, and its options in groups."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand

# By command. Tests parse each of them.
EXAMPLES = {
    "generate": (
        'generate "a (red:1.5) circle and a blue square" --model demo:unet',
        'generate "a cow and a horse" --model M --use deleak:cow,horse',
        'generate "a cat surfing" --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --use piecewise',
        "generate --recipe earlier.png --seed 2",
    ),
    "edit": (
        'edit "a red circle" "a green circle"',
        'edit "a cat" "a dog" --image cat.jpg --model M --set self_attention=0.6',
    ),
    "story": ('story "a red circle" "and a blue square" "and a green cross" --model demo:unet',),
    "inpaint": ('inpaint "a cat" --image room.jpg --mask sofa.png --model M',),
    "batch": (
        "batch prompts.txt --out runs --sweep seed=1-4",
        "batch prompts.txt --out runs --sweep reweight.circle=0.5,2 --baseline",
    ),
    "evaluate": ("evaluate runs", "evaluate runs --score my_metric.py"),
    "compare": (
        'compare "a circle and a square" --use nag:red --seeds 0-3',
        'compare "a red circle" --sweep reweight.red=0,0.5,2 --use maps:red',
    ),
    "ui": ("ui --browser", "ui --model stabilityai/stable-diffusion-xl-base-1.0"),
    "tune": ('tune "a cat surfing" "a city at night" --model M --psnr 28 --out fast.yaml',),
    "calibrate": ('calibrate "a cat" --model M --use block-threshold --out theta.safetensors',),
    "distil": ('distil "a cat" "a city at night" --model M --use sla --out sla.safetensors',),
    "profile": ('profile "a red circle" --use reweight:red=4 --count 4 --out heads.yaml',),
    "doctor": ("doctor", "doctor Wan-AI/Wan2.1-T2V-1.3B-Diffusers"),
    "list": ("list", "list deleak"),
}


class Command(TyperCommand):
    """A command whose help shows examples, and then its options under their groups' titles."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Examples"):
            for example in EXAMPLES[str(self.name)]:  # unwrapped, so that they can be copied
                formatter.write(f"  diffattn {example}\n")
        groups = defaultdict(list)
        for each in self.get_params(ctx):
            own = "Arguments" if each.param_type_name == "argument" else "Options"
            groups[getattr(each, "rich_help_panel", None) or own].append(each.get_help_record(ctx))
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl([*filter(None, records)])
