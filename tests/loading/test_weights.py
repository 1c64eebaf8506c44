"""A file's weights all reach the model, or the file is refused. These are replicas."""

import shutil
from pathlib import Path

import diffusers as d
import pytest
import torch
from safetensors.torch import load_file

import diffattn
from diffattn import DiffAttnError, Maps, Recipe
from diffattn.jobs import preparing
from diffattn.loading import adapters
from tests import replicas as r
from tests import tiny
from tests.replicas import hub_fixture, layouts  # noqa: F401
from tests.tiny import PROMPT, text

QUICK = Recipe(prompt=PROMPT, seed=1, steps=2, size=(32, 32))
FILE, T5 = "mine.safetensors", "text_encoders.t5xxl.transformer."


def loaded(weights, **settings):
    r.save(weights, FILE)
    return preparing.load_for(QUICK.changed(**settings), "cpu")


def assert_same(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("scale_name", ["scale_weight", "weight_scale"])
@pytest.mark.parametrize(
    ("base", "part", "weights"),
    [
        (r.WAN_5B, "transformer", lambda: layouts.wan(r.wan_5b().transformer)),
        (r.FLUX, "transformer", lambda: layouts.flux(r.flux().transformer)),
        (r.FLUX, "text_encoder_2", lambda: text.t5().state_dict()),
    ],
)
def test_scaled_fp8_weights_are_value_times_scale(base, part, weights, scale_name, hub):
    stored, meant = layouts.scaled_fp8(weights(), scale_name)
    r.save(meant, "meant.safetensors")
    expected = loaded({}, model=base, parts={part: "meant.safetensors"}).components[part]
    assert_same(loaded(stored, model=base, parts={part: FILE}).components[part], expected)


def test_a_whole_file_gives_each_component_that_it_holds(hub):
    pipe = r.flux()
    t5, meant = layouts.scaled_fp8(pipe.text_encoder_2.state_dict(), "scale_weight")
    pipe.text_encoder_2.load_state_dict(meant)
    clip = {"^(text_model.)?": "text_model."}
    weights = {
        **layouts.renamed(layouts.flux(pipe.transformer), {}, layouts.PREFIX),
        **layouts.renamed(pipe.vae.state_dict(), {}, "vae."),
        **layouts.renamed(
            pipe.text_encoder.state_dict(), clip, "text_encoders.clip_l.transformer."
        ),
        **layouts.renamed(t5, {}, T5),
        "text_encoders.t5xxl.logit_scale": torch.ones(1),
        "vocoder.conv.weight": torch.ones(1),
    }
    with pytest.warns(UserWarning, match="also holds vocoder, which is not read"):
        found = loaded(weights, model=FILE, base=r.FLUX)
    for name in ("transformer", "vae", "text_encoder", "text_encoder_2"):
        assert_same(found.components[name], pipe.components[name])


def without(weights, word):
    return {key: x for key, x in weights.items() if word not in key}


def as_nvfp4(weights):
    packed = torch.zeros(16, 8, dtype=torch.uint8)
    return weights | {
        "blocks.0.ffn.0.weight": packed,
        "blocks.0.ffn.0.weight_scale": torch.ones(16),
    }


def extra(key):
    return lambda weights: weights | {key: torch.ones(2, 2)}


FILES = {
    "wan": (r.WAN_5B, "transformer", lambda: layouts.wan(r.wan_5b().transformer)),
    "flux": (r.FLUX, "transformer", lambda: layouts.flux(r.flux().transformer)),
    "t5": (r.FLUX, "text_encoder_2", lambda: text.t5().state_dict()),
    "unet": (r.SDXL, "unet", lambda: load_file(r.V_PREDICTION)),
    "clip": (r.SDXL, "text_encoder_2", lambda: load_file(r.V_PREDICTION)),
}


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("wan", extra("vace_blocks.0.proj.weight"), "no place.*vace_blocks"),
        ("wan", as_nvfp4, "NVFP4"),
        ("wan", lambda x: without(x, "ffn.2"), "lacks.*ffn"),
        ("flux", extra("double_blocks.0.img_attn.qkv.weight_scale_inv"), "no place.*scale_inv"),
        ("flux", lambda x: without(x, "guidance_in"), "lacks.*guidance"),
        ("flux", lambda x: without(x, "txt_in"), "lacks"),
        ("t5", extra("encoder.block.9.layer.0.SelfAttention.q.weight"), "no place.*block.9"),
        ("t5", lambda x: without(x, "final_layer_norm"), "lacks.*final_layer_norm"),
        ("unet", extra(f"{layouts.PREFIX}time_embed.cond_proj.weight"), "no place.*cond_proj"),
        ("clip", lambda x: without(x, "ln_final"), "lacks.*final_layer_norm"),
    ],
)
def test_a_file_with_weights_left_over_or_missing_is_refused(kind, change, message, hub):
    base, part, weights = FILES[kind]
    weights = change({key: x.clone() for key, x in weights().items()})
    with pytest.raises(DiffAttnError, match=message):
        loaded(weights, model=base, parts={part: FILE})


@pytest.mark.parametrize(
    ("folder", "change", "message"),
    [
        ("transformer", extra("blocks.0.ffn.net.2.weight_scale"), "no place"),
        ("transformer", lambda x: without(x, "proj_out"), "lacks"),
        ("text_encoder", lambda x: without(x, "final_layer_norm"), "lacks"),
        ("transformer", extra("caption_projection.y_embedding"), None),  # as PixArt's has
    ],
)
def test_a_folder_with_weights_left_over_or_missing_is_refused(folder, change, message, hub):
    (file,) = (shutil.copytree(r.WAN_5B, Path("mine")) / folder).glob("*.safetensors")
    r.save(change({key: x.clone() for key, x in load_file(file).items()}), file)
    if message is None:
        assert_same(diffattn.load("mine").transformer, diffattn.load(r.WAN_5B).transformer)
        return
    with pytest.raises(DiffAttnError, match=message):
        diffattn.load("mine")


def test_a_hub_model_is_loaded_from_its_download_and_keeps_its_name(hub, monkeypatch):
    spec = preparing.check(QUICK.changed(model=r.WAN_5B)).spec
    spec.base_repo = spec.base_repo._replace(repo="owner/name")
    monkeypatch.setattr(type(spec.base_repo), "variant", lambda *_: None)
    monkeypatch.setattr(d.WanPipeline, "download", lambda *_, **__: r.WAN_5B)
    assert spec.build({"default": torch.float32}, {}).name_or_path == "owner/name"


def test_each_of_two_denoisers_gets_the_lora_that_is_named_for_it(hub):
    recipe = QUICK.changed(model=r.WAN_A14B, loras=[r.LOW_NOISE, r.HIGH_NOISE])
    expected = {"transformer": ["diffattn_1"], "transformer_2": ["diffattn_0"]}
    assert preparing.load_for(recipe, "cpu").get_list_adapters() == expected
    unclear = recipe.changed(loras=shutil.copy(r.LOW_NOISE, "low_poly.safetensors"))
    with pytest.raises(DiffAttnError, match="@transformer or @transformer_2"):
        preparing.check(unclear)
    with pytest.warns(UserWarning, match="into transformer alone"):
        pipe = preparing.load_for(unclear.changed(strict=False), "cpu")
    assert pipe.get_list_adapters() == {"transformer": ["diffattn_0"]}
    with pytest.raises(DiffAttnError, match="holds 2 LoRAs"):
        preparing.check(recipe.changed(loras=r.LIGHTNING))


def lycoris(weights, *names):
    layers = {key.partition(".")[0] for key in weights}
    return {f"{layer}.{name}": torch.ones(4, 4) for layer in layers for name in names}


def factors(layer, down="lora_down", up="lora_up"):
    return {f"{layer}.{down}.weight": torch.ones(2, 16), f"{layer}.{up}.weight": torch.ones(16, 2)}


@pytest.mark.parametrize(
    ("model", "lora", "change", "message"),
    [
        (r.SDXL, r.LORA, lambda x: x | lycoris(x, "dora_scale"), "a DoRA"),
        (r.SDXL, r.LORA, lambda x: lycoris(x, "lokr_w1", "lokr_w2"), "LyCORIS LoKr"),
        (r.SDXL, r.LORA, lambda x: lycoris(x, "hada_w1_a", "hada_w1_b"), "LyCORIS LoHa"),
        (
            r.WAN_5B,
            r.LOW_NOISE,
            extra("diffusion_model.blocks.0.norm3.diff"),
            "whole weights .1 in all.*norm3.diff.*--no-strict",
        ),
        (
            r.WAN_5B,
            r.LOW_NOISE,
            lambda x: x | factors("diffusion_model.blocks.7.self_attn.q"),
            "only a part",
        ),
        (r.WAN_5B, r.LOW_NOISE, lambda x: without(x, "0.cross_attn.q.lora_up"), "LoRA"),
    ],
)
def test_a_lora_that_would_act_in_part_is_refused(model, lora, change, message, hub):
    with pytest.raises(DiffAttnError, match=message):
        loaded(change(load_file(lora)), model=model, loras=FILE)


def test_loras_whose_factors_diffusers_rearranges_are_whole(hub):
    fused = {"down": torch.randn(2, r.FLUX_WIDTH), "up": torch.randn(3 * r.FLUX_WIDTH, 2)}
    weights = {
        f"lora_unet_double_blocks_0_img_attn_qkv.lora_{k}.weight": x for k, x in fused.items()
    }
    weights["lora_unet_double_blocks_0_img_attn_qkv.alpha"] = torch.tensor(1.0)
    assert loaded(weights, model=r.FLUX, loras=FILE).get_list_adapters()
    layer = "diffusion_model.layers.0.attention.to_q"
    side = round(r.z_image().transformer.config.dim / 4)
    lokr = {f"{layer}.lokr_w1": torch.randn(4, 4), f"{layer}.lokr_w2": torch.randn(side, side)}
    r.save(lokr, "lokr.safetensors")
    plain = QUICK.changed(model=r.Z_IMAGE, guidance=0)
    assert plain.changed(loras="lokr.safetensors").run("cpu").frames != plain.run("cpu").frames


def with_embeddings(pipe, tmp_path, *words):
    vectors = {word: torch.randn(3, pipe.text_encoder.config.hidden_size) for word in words}
    for word, each in vectors.items():
        r.save({"emb_params": each}, tmp_path / f"{word}.safetensors")
    adapters.load(pipe, Recipe(embeddings=[str(tmp_path / f"{x}.safetensors") for x in words]))
    return vectors


def test_an_embedding_is_all_its_vectors_whatever_it_is_called(tmp_path):
    pipe, words = tiny.CASES["sd"].pipe(), ("SoftInk_1", "SoftInk", "ink", "c", "bad (v2)", "墨")
    tokenizer, other_words = pipe.tokenizer, pipe.tokenizer("a pink cow").input_ids
    for word, vectors in with_embeddings(pipe, tmp_path, *words).items():
        for typed in (word, word.lower()):
            ids = tokenizer(pipe.maybe_convert_prompt(f"a {typed}, cow", tokenizer)).input_ids
            assert torch.equal(pipe.text_encoder.get_input_embeddings().weight[ids[2:-3]], vectors)
    assert tokenizer(pipe.maybe_convert_prompt("a pink cow", tokenizer)).input_ids == other_words
    named, placed = Maps(["SoftInk"]), Maps([(2, 3, 4)])
    with diffattn.attach(pipe, named, placed):
        tiny.CASES["sd"].run(pipe, "a SoftInk cow", num_inference_steps=1)
    torch.testing.assert_close(named["SoftInk"], placed[2, 3, 4])


def test_clip_still_pools_the_whole_prompt_beside_an_embedding(tmp_path):
    pipe = tiny.CASES["sd"].pipe()
    pipe.text_encoder.eos_token_id = 2  # as in the configurations of SD, SDXL and FLUX.1
    with_embeddings(pipe, tmp_path, "ink")
    output = pipe.text_encoder(pipe.tokenizer("a ink cow", return_tensors="pt").input_ids)
    assert torch.equal(output.pooler_output, output.last_hidden_state[:, -1])


def test_an_embedding_for_one_of_two_clip_encoders_is_refused(tmp_path):
    with pytest.raises(DiffAttnError, match="only one of the two text encoders"):
        with_embeddings(tiny.CASES["sdxl"].pipe(), tmp_path, "ink")
