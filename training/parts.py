"""Components that the bundled models share: VAEs and tokenizers with fixed weights."""

import json
import string
from collections.abc import Sequence
from typing import Any

import torch
from diffusers import AutoencoderKL, AutoencoderKLCogVideoX
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch import Tensor
from transformers import CLIPTextConfig, CLIPTokenizer, T5Tokenizer

from training.scenes import PICTURES

TEXT_LENGTH = 16
LETTERS = string.ascii_lowercase + string.digits + string.punctuation
_VAE = {
    "block_out_channels": (8,),
    "latent_channels": 3,
    "norm_num_groups": 1,
    "scaling_factor": 1.0,
}
_LARGE = 2048.0


def zeroed(module: Any) -> Any:
    for parameter in module.requires_grad_(False).parameters():
        parameter.zero_()
    return module.eval()


def waves(angles: Tensor) -> Tensor:
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


@torch.no_grad()
def train_only(parameter: Tensor, free: Tensor) -> None:
    """Zero the parameter outside `free`, and keep its gradient zero there."""
    parameter *= free
    parameter.register_hook(lambda gradient: gradient * free)


def picture_vae() -> AutoencoderKL:
    """Build an `AutoencoderKL` whose latents are the pixels."""
    vae = AutoencoderKL(
        **_VAE,
        sample_size=PICTURES.size,
        shift_factor=0.0,
        use_quant_conv=False,
        use_post_quant_conv=False,
        mid_block_add_attention=False,
    )
    for half in (zeroed(vae).encoder, vae.decoder):
        _pass_through(half.conv_in, half.conv_norm_out, half.conv_out, tap=(1, 1))
    return vae


def video_vae(size: int) -> AutoencoderKLCogVideoX:
    """Build an `AutoencoderKLCogVideoX` whose latents are the frames."""
    vae = AutoencoderKLCogVideoX(
        **_VAE,
        down_block_types=("CogVideoXDownBlock3D",),
        up_block_types=("CogVideoXUpBlock3D",),
        layers_per_block=1,
        temporal_compression_ratio=1,
        sample_height=size,
        sample_width=size,
    )
    encoder, decoder = zeroed(vae).encoder, vae.decoder
    decoder.norm_out.conv_y.conv.bias[:] = 1
    for half, norm in ((encoder, encoder.norm_out), (decoder, decoder.norm_out.norm_layer)):
        _pass_through(half.conv_in.conv, norm, half.conv_out.conv, tap=(2, 1, 1))
    return vae


def _pass_through(first: Any, norm: Any, last: Any, tap: tuple[int, ...]) -> None:
    """Make half of a zeroed VAE the identity. `tap` is the kernels' weight on the pixel itself.

    Zero weights make the residual blocks identities. Two large constant channels turn the last
    GroupNorm into a fixed division, and silu(x) - silu(-x) = x undoes the activation.
    """
    both_signs = torch.cat([torch.eye(3), -torch.eye(3)])
    first.weight[:6, :, *tap] = both_signs
    first.bias[6:] = torch.tensor([_LARGE, -_LARGE])
    norm.weight[:6] = _LARGE / 2
    last.weight[:3, :6, *tap] = both_signs.T
    last.bias[3:] = -30.0  # the encoder's log-variance


def clip_tokenizer(words: Sequence[str]) -> CLIPTokenizer:
    """Build a CLIP tokenizer with one token for each word. Other words split into letters."""
    bpe = Tokenizer(models.BPE(end_of_word_suffix="</w>"))
    bpe.pre_tokenizer = pre_tokenizers.Whitespace()
    bpe.train_from_iterator(
        words, trainers.BpeTrainer(end_of_word_suffix="</w>", show_progress=False)
    )
    merges = [tuple(pair) for pair in json.loads(bpe.to_str())["model"]["merges"]]
    pieces = {*bpe.get_vocab(), *LETTERS, *(f"{letter}</w>" for letter in LETTERS)}
    ordered = [*sorted(pieces), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {piece: index for index, piece in enumerate(ordered)}
    return CLIPTokenizer(vocab=vocabulary, merges=merges, model_max_length=TEXT_LENGTH)


def t5_tokenizer(words: Sequence[str]) -> T5Tokenizer:
    """Build a T5 tokenizer with one token for each word. Other words split into letters."""
    special = [(piece, 0.0) for piece in ("<pad>", "</s>", "<unk>")]
    letters = [(letter, -5.0) for letter in "▁" + LETTERS + string.ascii_uppercase]
    return T5Tokenizer(vocab=[*special, *((f"▁{w}", -1.0) for w in words), *letters], extra_ids=0)


def clip_config(tokenizer: CLIPTokenizer, width: int) -> CLIPTextConfig:
    """Return the configuration of a CLIP text model with one layer and one head."""
    return CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=4,
        projection_dim=4,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=TEXT_LENGTH,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
