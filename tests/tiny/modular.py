"""Modular twins of classic cases: the same components, and the same result."""

import functools
from dataclasses import replace

import diffusers as d
import torch
import transformers as t

from tests.tiny import CASES, NEGATIVE, PROMPT, newer
from tests.tiny.job import Job, assembled
from tests.tiny.text import CHAT

CLASSES = {
    "sdxl": d.StableDiffusionXLModularPipeline,
    "sd3": d.StableDiffusion3ModularPipeline,
    "flux": d.FluxModularPipeline,
    "flux2": d.Flux2ModularPipeline,
    "qwen-image": d.QwenImageModularPipeline,
    "z-image": d.ZImageModularPipeline,
    "wan": d.WanModularPipeline,
    "wan 2.2": d.Wan22ModularPipeline,
    "ltx video": d.LTXModularPipeline,
}
UNGUIDED = ("flux", "flux2")


def sdxl_pooled(prompt=PROMPT, negative=NEGATIVE):
    """The second encoder's pooled texts, as arguments of the classic pipeline.

    That one pools with the first encoder that has a projection, and its twin with the last. In
    trained models only the second has one, but in the tiny case both do.
    """
    with torch.random.fork_rng(devices=[]):
        pipe = CASES["sdxl"].pipe()
    ids = pipe.tokenizer_2([prompt, negative], padding="max_length", return_tensors="pt").input_ids
    pooled = pipe.text_encoder_2(ids).text_embeds
    return {"pooled_prompt_embeds": pooled[:1], "negative_pooled_prompt_embeds": pooled[1:]}


# What the classic case must be called with to give its twin's result.
CLASSIC_CHANGES = {name: {} for name in CLASSES} | {
    "sdxl": sdxl_pooled(),
    "flux": {"true_cfg_scale": 1.0, "negative_prompt": None},
}


def twin(name):
    classic = CASES[name].pipe()
    parts = {**classic.config, **classic.components}
    parts |= {"guider": newer.guider(), "guider_2": newer.guider()}
    if name == "z-image":
        # Its classic pipeline adds the scaled difference to the positive prediction.
        parts["guider"] = d.ClassifierFreeGuidance(2.0, use_original_formulation=True)
        parts["image_processor"] = classic.image_processor  # whose stride it goes by
    pipe = assembled(CLASSES[name], parts, decodes=False)
    # The blocks hold their own templates, which must fit the tiny tokenizer as the classic ones do.
    encoder = pipe._blocks.sub_blocks["text_encoder"]
    for block in (encoder, *encoder.sub_blocks.values()):
        if name == "flux2":
            block.DEFAULT_SYSTEM_MESSAGE = classic.system_message
        if name == "qwen-image":
            block.prompt_template_encode_start_idx = classic.prompt_template_encode_start_idx
    return pipe


def _as_tokens(latents, patch):
    return torch.pixel_unshuffle(latents.flatten(1, -3), patch).flatten(2).mT


# These classic pipelines return their latents as tokens, and their twins as pictures.
PACKED = {
    "flux": lambda latents: _as_tokens(latents, 2),
    "flux2": lambda latents: latents.flatten(2).mT,
    "qwen-image": lambda latents: _as_tokens(latents, 2),
    "ltx video": lambda latents: latents.flatten(2).mT,
}


def _job(name):
    case, guided = CASES[name], name not in UNGUIDED
    arguments = {k: v for k, v in case.arguments.items() if k != "true_cfg_scale"}
    if guided:
        arguments.pop("guidance_scale", None)
        arguments["negative_prompt"] = NEGATIVE
    build, finish = functools.partial(twin, name), PACKED.get(name, torch.as_tensor)
    return Job(build, arguments, case.grid, guided, amplify=False, finish=finish)


TWINS = {name: _job(name) for name in CLASSES}


def _loadable_processor():
    """Qwen3-VL's cannot be loaded without torchvision, and FLUX.3 uses only its text side."""
    pictures = t.CLIPImageProcessorPil(size=8, crop_size=8)
    return t.LlavaProcessor(pictures, newer.vl_tokenizer(), patch_size=4, chat_template=CHAT)


def saved(name, folder):
    """Save a modular repository that can decode: "sdxl", "wan" or "flux3"."""
    if name == "flux3":
        # As deep as the default `text_encoder_out_layers` need, which a repository cannot change.
        build = functools.partial(newer.flux3, _loadable_processor, layers=32, layers_read=8)
        pipe = replace(newer.NEWER[name], build=build).pipe()
    else:
        pipe = assembled(CLASSES[name], CASES[name].pipe().components)
    pipe.save_pretrained(str(folder))
    return folder
