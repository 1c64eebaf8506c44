"""Processors on a pipeline that you built with diffusers: python own_pipeline.py [MODEL]"""

import sys
from importlib.resources import files

import torch
from diffusers import DiffusionPipeline

import diffattn

model = sys.argv[1] if len(sys.argv) > 1 else str(files("diffattn") / "demo/models/unet")
pipe = DiffusionPipeline.from_pretrained(model, use_safetensors=True)
pipe.to("cuda" if torch.cuda.is_available() else "cpu")

places = diffattn.Regions({"red circle": (0, 0, 0.5, 1), "blue square": (0.5, 0, 1, 1)})
maps = diffattn.Maps(["circle"])
with diffattn.attach(pipe, diffattn.Reweight({"blue square": 1.5}), places, maps) as run:
    image = pipe(
        "a red circle and a blue square",
        num_inference_steps=20,
        guidance_scale=3,
        generator=torch.Generator().manual_seed(0),
    ).images[0]

print(run.report())
image.save("placed.png")
maps.overlay("circle", image).save("placed.circle.png")
