"""Weights under the names that published single files and LoRAs give them."""

import re

import gguf
import torch

PREFIX = "model.diffusion_model."


def renamed(weights, rules, prefix=""):
    """Each rule is a pattern and its replacement. All are applied, in order."""

    def name_of(key):
        for pattern, replacement in rules.items():
            key = re.sub(pattern, replacement, key)
        return prefix + key

    return {name_of(key): weight.contiguous() for key, weight in weights.items()}


def fused(weights, parts, whole):
    """With the tensors whose names have each of `parts` as one, under `whole`."""
    weights = dict(weights)
    for key in [key for key in weights if parts[0] in key]:
        pieces = [key.replace(parts[0], part) for part in parts]
        if all(piece in weights for piece in pieces):
            weights[key.replace(parts[0], whole)] = torch.cat([*map(weights.pop, pieces)])
    return weights


def _numbered(stack, first):
    """A UNet's block, at one layer to a level."""
    return lambda m: f"{stack}.{2 * int(m[1]) + int(m[3]) + first}.{int(m[2] == 'attentions')}"


_UNET = {
    r"(?<=resnets\.\d\.)norm1": "in_layers.0",
    r"(?<=resnets\.\d\.)conv1": "in_layers.2",
    r"(?<=resnets\.\d\.)norm2": "out_layers.0",
    r"(?<=resnets\.\d\.)conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
    r"down_blocks\.(\d)\.(resnets|attentions)\.(\d)": _numbered("input_blocks", 1),
    r"up_blocks\.(\d)\.(resnets|attentions)\.(\d)": _numbered("output_blocks", 0),
    "down_blocks.0.downsamplers.0.conv": "input_blocks.2.0.op",
    "up_blocks.0.upsamplers.0": "output_blocks.1.1",
    r"mid_block\.resnets\.(\d)": lambda m: f"middle_block.{2 * int(m[1])}",
    "mid_block.attentions.0": "middle_block.1",
    r"time_embedding\.linear_(\d)": lambda m: f"time_embed.{2 * int(m[1]) - 2}",
    r"add_embedding\.linear_(\d)": lambda m: f"label_emb.0.{2 * int(m[1]) - 2}",
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
}
_OPEN_CLIP = {
    "text_model.embeddings.position_embedding.weight": "positional_embedding",
    r"text_model\.(embeddings\.)?": "",
    "final_layer_norm": "ln_final",
    "encoder.layers": "transformer.resblocks",
    "layer_norm": "ln_",
    "fc1": "c_fc",
    "fc2": "c_proj",
    "self_attn": "attn",
}


def sdxl(pipe):
    """Its VAE is left out."""
    big = dict(pipe.text_encoder_2.state_dict())
    big["text_projection"] = big.pop("text_projection.weight").T
    big = fused(big, ("q_proj.", "k_proj.", "v_proj."), "in_proj_")
    small = {"^(text_model.)?": "text_model."}
    return (
        renamed(pipe.unet.state_dict(), _UNET, PREFIX)
        | renamed(pipe.text_encoder.state_dict(), small, "conditioner.embedders.0.transformer.")
        | renamed(big, _OPEN_CLIP, "conditioner.embedders.1.model.")
    )


_FLUX = {
    r"time_text_embed\.": "",
    "timestep_embedder": "time_in",
    "text_embedder(?=.linear)": "vector_in",
    "guidance_embedder": "guidance_in",
    "linear_1": "in_layer",
    "linear_2": "out_layer",
    "context_embedder": "txt_in",
    "x_embedder": "img_in",
    "^proj_out": "final_layer.linear",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
    r"single_transformer_blocks(\.\d)(\.attn)?": r"single_blocks\1",
    "transformer_blocks": "double_blocks",
    "proj_out": "linear2",
    "norm.linear": "modulation.lin",
    "norm1.linear": "img_mod.lin",
    "norm1_context.linear": "txt_mod.lin",
    "attn.norm_added_": "txt_ATTN.norm_",
    "attn.to_add_out": "txt_ATTN.proj",
    "attn.added": "txt_ATTN.qkv",
    "attn.to_out.0": "attn.proj",
    "attn": "img_attn",
    "ATTN": "attn",
    "norm_q.weight": "norm.query_norm.scale",
    "norm_k.weight": "norm.key_norm.scale",
    r"ff\.net": "img_mlp",
    r"ff_context\.net": "txt_mlp",
    r"0\.proj\.": "0.",
}


def flux(model):
    weights = dict(model.state_dict())
    for key in ("norm_out.linear.weight", "norm_out.linear.bias"):  # the shift comes first
        weights[key] = torch.cat(weights[key].chunk(2)[::-1])
    projections = ("attn.to_q", "attn.to_k", "attn.to_v")
    weights = fused(weights, (*projections, "proj_mlp"), "linear1")
    weights = fused(weights, projections, "attn.qkv")
    weights = fused(weights, [f"add_{x}_proj" for x in "qkv"], "added")
    return renamed(weights, _FLUX)


_WAN = {
    "condition_embedder.time_proj": "time_projection.1",
    r"condition_embedder\.(\w+)_embedder\.linear_(\d)": lambda m: (
        f"{m[1]}_embedding.{2 * int(m[2]) - 2}"
    ),
    "^scale_shift_table": "head.modulation",
    "scale_shift_table": "modulation",
    "proj_out": "head.head",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    "to_out.0": "o",
    r"\.to_": ".",
    r"ffn\.net\.(\d)(\.proj)?": r"ffn.\1",
    "norm2": "norm3",
}


def wan(model):
    return renamed(model.state_dict(), _WAN)


def lora(model, rules, prefix):
    """Of rank 2, on the attention's projections, with Kohya's names for the two factors."""
    weights = {}
    for name, layer in model.named_modules():
        if re.search(r"attn\d?\.to_([qkv]|out\.0)$|ffn.net.(0.proj|2)$", name):
            weights[f"{name}.lora_down.weight"] = torch.randn(2, layer.in_features) / 3
            weights[f"{name}.lora_up.weight"] = torch.randn(layer.out_features, 2) / 3
            weights[f"{name}.alpha"] = torch.tensor(2.0)
    return renamed(weights, rules, prefix)


def unet_lora(model):
    return lora(model, _UNET | {r"\.(?!lora_|alpha|weight)": "_"}, "lora_unet_")


def wan_lora(model):
    return lora(model, _WAN, "diffusion_model.")


def ip_adapter(model, embedding_size):
    width = model.config.cross_attention_dim
    weights = {
        "image_proj.proj.weight": torch.randn(4 * width, embedding_size),
        "image_proj.proj.bias": torch.zeros(4 * width),
        "image_proj.norm.weight": torch.ones(width),
        "image_proj.norm.bias": torch.zeros(width),
    }
    for n in range(1, len(model.attn_processors), 2):
        weights |= {f"ip_adapter.{n}.to_{x}_ip.weight": torch.randn(16, width) / 4 for x in "kv"}
    return weights


def scaled_fp8(weights, scale_name, prefix=""):
    """As ComfyUI stores the blocks' matrices. Returns the file's tensors, and what they mean."""
    stored, meant = {f"{prefix}scaled_fp8": torch.zeros(2).to(torch.float8_e4m3fn)}, {}
    for key, weight in weights.items():
        stored[key] = meant[key] = weight.clone()
        if weight.ndim == 2 and "block" in key and key.endswith(".weight"):
            layer, scale = key.removesuffix("weight"), weight.abs().max() / 448
            stored[key] = (weight / scale).to(torch.float8_e4m3fn)
            stored |= {layer + scale_name: scale, f"{layer}scale_input": torch.tensor(1.0)}
            meant[key] = stored[key].float() * scale
    return stored, meant


def save_gguf(weights, path):
    """Q8_0, wherever a matrix has whole blocks."""
    writer, kind = gguf.GGUFWriter(path, "flux"), gguf.GGMLQuantizationType.Q8_0
    for name, weight in weights.items():
        if weight.ndim == 2 and weight.shape[1] % 32 == 0 and "blocks" in name:
            writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
