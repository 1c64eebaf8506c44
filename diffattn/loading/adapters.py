"""A recipe's LoRAs, textual inversions and IP-Adapter: checking them and loading them."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from safetensors.torch import load_file
from tokenizers import Regex, normalizers

from diffattn.errors import ModelError, SettingError, error_field, refuse_if, suggest
from diffattn.extend.settings import changed
from diffattn.families import denoisers_of, published
from diffattn.loading.pipeline_spec import BUILD_LOCK, PipelineSpec
from diffattn.loading.sources import load_errors, locate, read_header
from diffattn.processors.layout.lora_tags import Tag, adapter_for, lora_layers, sources_in
from diffattn.processors.layout.regional_prompts import RegionalPrompts
from diffattn.protocols import Pipeline
from diffattn.recipe.model import Lora, Recipe

# In an embedding for several text encoders: the suffix of each tensor's encoder and tokenizer.
_ENCODER_SUFFIXES = {"clip_l": "", "clip_g": "_2", "t5": "_2"}
_PRIVATE_USE = 0xF0000  # the characters from here on stand for embeddings' vectors
_USUAL_LORA = "pytorch_lora_weights.safetensors"
# diffusers drops a DoRA's magnitudes, and reads none of the others.
_UNSUPPORTED = {
    r"\.dora_scale$": "a DoRA",
    r"\.hada_": "a LyCORIS LoHa",
    r"\.lora_mid\.": "a LyCORIS LoCon with a Tucker decomposition",
    r"\.(oft_\w+|[ab][12]\.weight|on_input)$": "a LyCORIS OFT, GLoRA or IA3",
}
_DOWN = re.compile(r"(lora_A(\.\w+)?|[._]down)\.weight$")
_UP = re.compile(r"(lora_B(\.\w+)?|[._]up)\.weight$")
_KRONECKER = re.compile(r"\.lokr_w1(_a)?$")
# What a LoRA may hold beside its factors. diffusers passes over differences of whole weights.
_EXTRAS = re.compile(
    r"\.(alpha|lokr_\w+|lora_B\.bias)$|lora_magnitude|norm\.scale$|norm_\w+\.weight$"
)


def check(recipe: Recipe, spec: PipelineSpec, cls: type) -> None:
    """Raise unless a pipeline of this spec and class can load all the recipe's adapters."""
    check_loras(recipe, cls, spec.denoisers)
    for tag in _regional_tags(recipe):  # so that no LoRA is read that the recipe does not list
        with error_field("RegionalPrompts.regions"):
            adapter_for(tag.name, _lora_sources(recipe.loras))
    _check_embeddings(recipe.embeddings, cls)
    if recipe.ip_adapter:
        _check_ip_adapter(recipe.ip_adapter, spec, cls)


def load(pipe: Pipeline, recipe: Recipe) -> None:
    """Load all the adapters of a checked recipe into its pipeline."""
    if recipe.loras:
        _load_loras(pipe, recipe)
    for name in sorted(recipe.embeddings, key=lambda x: len(Path(x).stem)):  # the last match first
        _load_embedding(pipe, name, recipe.strict)
    if recipe.ip_adapter:
        _load_ip_adapter(pipe, recipe.ip_adapter)


@error_field("loras")
def check_loras(recipe: Recipe, cls: type, denoisers: Sequence[str]) -> None:
    """Raise unless a pipeline of this class and these denoisers can load the recipe's LoRAs."""
    for lora in recipe.loras:
        if not hasattr(cls, "load_lora_weights"):
            raise ModelError(f"{cls.__name__} takes no LoRA. Leave {lora.name} out.")
        if lora.part not in (None, *denoisers):
            raise SettingError(
                f"There is no denoiser {lora.part!r}. {suggest(str(lora.part), denoisers)}"
            )
        file = _lora_file(lora.name, recipe.strict)
        with load_errors(lora.name, "LoRA"):
            if file.suffix != ".safetensors":
                raise ValueError("it should be a .safetensors file")
            keys = read_header(file)
            for pattern, kind in _UNSUPPORTED.items():
                if any(re.search(pattern, key) for key in keys):
                    raise ValueError(
                        f"it is {kind}, which diffusers does not apply. Use a plain LoRA."
                    )
        if len(denoisers) > 1 and not _denoiser_of(lora, file):
            doubt = f"The LoRA {lora.name} would go into {denoisers[0]} alone."
            remedy = f"Add @{denoisers[0]} or @{denoisers[1]}, or list it once with each."
            refuse_if(recipe.strict, SettingError(f"{doubt} {remedy}"))


def _lora_file(name: str, is_strict: bool) -> Path:
    """Return a LoRA's file, also where its name is that of a folder or a repository."""
    repo, subfolder, file = locate(name, "LoRA")
    if file:
        return file
    with load_errors(name, "LoRA"):
        if Path(repo).is_dir():
            paths = [Path(each.name) for each in Path(repo).iterdir()]
        else:
            paths = [*map(Path, huggingface_hub.list_repo_files(repo))]
        here = (x for x in paths if x.is_relative_to(subfolder) and x.suffix == ".safetensors")
        if not (found := sorted(x.relative_to(subfolder).as_posix() for x in here)):
            raise ValueError("it holds no .safetensors file. Pickled ones can run code.")
    if len(found := [_USUAL_LORA] if _USUAL_LORA in found else found) > 1:
        doubt = f"{name} holds {len(found)} LoRAs, of which {found[0]} would be loaded."
        refuse_if(is_strict, ModelError(f"{doubt} Name one, as in {name}/{found[1]}."))
    return _lora_file(f"{name.rstrip('/')}/{found[0]}", is_strict)


def _denoiser_of(lora: Lora, file: Path) -> str | None:
    """Return which of two denoisers a LoRA is for, if the recipe or its file's name says so."""
    says_noise = re.search("(high|low).?noise", file.name, re.IGNORECASE)  # unlike low_poly
    return lora.part or (published.expert_named(says_noise[0]) if says_noise else None)


def without_regional_loras(recipe: Recipe) -> list[Lora]:
    """Return the recipe's LoRAs, with a scale of 0 for those that RegionalPrompts names."""
    sources, named = _lora_sources(recipe.loras), set()
    for tag in _regional_tags(recipe):
        with contextlib.suppress(SettingError):  # it may be one that a user's pipeline came with
            named.add(adapter_for(tag.name, sources))
    pairs = zip(sources, recipe.loras, strict=True)
    return [changed(lora, scale=0) if name in named else lora for name, lora in pairs]


def _regional_tags(recipe: Recipe) -> list[Tag]:
    return [tag for x in recipe.processors if isinstance(x, RegionalPrompts) for tag in x.loras]


def _lora_sources(loras: Sequence[Lora]) -> dict[str, str]:
    """Return each LoRA's source, by the adapter name under which it is loaded."""
    return {f"diffattn_{index}": lora.name for index, lora in enumerate(loras)}


def set_lora_scales(pipe: Pipeline, loras: Sequence[Lora]) -> None:
    """Set the scales of a recipe's loaded LoRAs, and leave the pipeline's other adapters alone."""
    scales = {name: lora.scale for name, lora in zip(_lora_sources(loras), loras, strict=True)}
    for layer in lora_layers(pipe):
        for name, scale in scales.items():
            layer.set_scale(name, scale)


@error_field("loras")
def _load_loras(pipe: Pipeline, recipe: Recipe) -> None:
    """Load a recipe's LoRAs, and activate them beside the adapters that are active already."""
    before = {layer: layer.active_adapters for layer in lora_layers(pipe)}
    sources, (_, *later) = _lora_sources(recipe.loras), denoisers_of(pipe)
    for name, lora in zip(sources, recipe.loras, strict=True):
        file = _lora_file(lora.name, recipe.strict)
        options: dict[str, Any] = {"adapter_name": name, "use_safetensors": True}
        options |= {f"load_into_{x}": True for x in later if x == _denoiser_of(lora, file)}
        tensors, reason = load_file(file), "it has no weights for this model. Is it for another?"
        try:
            with BUILD_LOCK:
                pipe.load_lora_weights(str(file.parent), weight_name=file.name, **options)
            is_loaded = any(name in loaded for loaded in pipe.get_list_adapters().values())
        except Exception as error:  # diffusers and peft raise many kinds
            is_loaded, reason = False, " ".join(str(error).split())[:400]
        if not is_loaded:
            if any(map(_KRONECKER.search, tensors)):
                reason = "it is a LyCORIS LoKr, which diffusers does not apply to this model."
            raise ModelError(f"Cannot load the LoRA {lora.name!r}: {reason}")
        if len([*filter(_DOWN.search, tensors)]) != len([*filter(_UP.search, tensors)]):
            raise ModelError(f"The LoRA {lora.name!r} lacks some factors. Download it again.")
        if left := _left_over(pipe, name, tensors):
            cause = f"diffusers loads only a part of the LoRA {lora.name!r}. It leaves out {left}"
            effect = "so the output would not be what its makers meant"
            remedy = "Use a plain LoRA for this model, or a checkpoint that has it merged in."
            refuse_if(recipe.strict, ModelError(f"{cause}, {effect}. {remedy}"))
    sources_in(pipe).update(sources)
    for layer in lora_layers(pipe):
        layer.set_adapter([*before.get(layer, ()), *sources])


def _left_over(pipe: Pipeline, adapter: str, tensors: Mapping[str, Any]) -> str | None:
    """Describe what a LoRA's file holds and the loaded adapter lacks, or return None."""
    own = [
        pair
        for layer in lora_layers(pipe)
        for pair in layer.named_parameters()
        if adapter in pair[0].split(".")
    ]
    acting = {key: x for key, x in tensors.items() if x.float().any() and not _DOWN.search(key)}
    factors = {key for key in acting if _UP.search(key) or _KRONECKER.search(key)}
    has_biases = any(key.endswith(".bias") for key, _ in own)
    biases = {key for key in acting if has_biases and key.endswith(".diff_b") and "norm" not in key}
    if lost := sorted(x for x in acting.keys() - factors - biases if not _EXTRAS.search(x)):
        return f"its changes to whole weights ({len(lost)} in all, such as {lost[0]})"
    # diffusers renames, splits and rescales the factors, which keeps the number of their rows.
    held = sum(len(acting[key]) for key in factors)
    loaded = sum(len(x) for key, x in own if re.match(r"lora_B.*weight|lokr_w1(_a)?\.", key))
    return f"{1 - loaded / held:.1%} of its layers' outputs" if loaded < held else None


@contextlib.contextmanager
def temporary_loras(pipe: Pipeline, recipe: Recipe) -> Iterator[None]:
    """Load LoRAs into a user's pipeline, and restore its own adapters afterwards."""
    loras, before = recipe.loras, {layer: layer.active_adapters for layer in lora_layers(pipe)}
    try:
        if loras:
            _load_loras(pipe, recipe)
        yield
    finally:
        if loras and not before:
            pipe.unload_lora_weights()
        elif loras:
            pipe.delete_adapters([*_lora_sources(loras)])
            for layer, names in before.items():
                layer.set_adapter(names)


@error_field("embeddings")
def _check_embeddings(names: Sequence[str], cls: type) -> None:
    """Raise unless a pipeline of this class can load these files as textual inversions."""
    words = [Path(name).stem.lower() for name in names]
    for name, word in zip(names, words, strict=True):
        if not hasattr(cls, "load_textual_inversion"):
            raise ModelError(f"{cls.__name__} takes no embeddings. Leave {name} out.")
        path = Path(name).expanduser()
        if not (path.is_file() and path.suffix == ".safetensors"):
            raise ModelError(f"The embedding {name!r} should be a .safetensors file that exists.")
        if words.count(word) > 1:
            raise ModelError(f"Two embeddings would be the word {word!r}. Rename one file.")


@error_field("embeddings")
def _load_embedding(pipe: Pipeline, name: str, is_strict: bool) -> None:
    """Load a textual inversion as a new word, which is its file's name without the suffix."""
    path = Path(name).expanduser()
    with load_errors(name, "embedding"):
        tensors = load_file(path)
        if not tensors or (len(tensors) > 1 and tensors.keys() - _ENCODER_SUFFIXES):
            raise ValueError("it should hold one tensor, or one for each text encoder.")
        for key, vectors in tensors.items():
            suffix = _ENCODER_SUFFIXES.get(key, "")
            encoder = [getattr(pipe, x + suffix, None) for x in ("tokenizer", "text_encoder")]
            if None in encoder:
                raise ValueError("it was made for another family of models.")
            _add_word(pipe, path.stem, vectors.reshape(-1, vectors.shape[-1]), *encoder)
    if len(tensors) == 1 and "CLIP" in type(getattr(pipe, "text_encoder_2", None)).__name__:
        cause = f"The embedding {name!r} has vectors for only one of the two text encoders."
        refuse_if(is_strict, ModelError(f"{cause} Use one that was made for this model."))


def _add_word(pipe: Pipeline, word: str, vectors: Any, tokenizer: Any, encoder: Any) -> None:
    """Make a tokenizer and its encoder read a whole word, in any case, as these vectors.

    diffusers would replace text in the prompt, which misses capitals and matches within words.
    """
    tokens = [chr(_PRIVATE_USE + len(tokenizer) % 0xF000 + n) for n in range(len(vectors))]
    pairs = [{token: vector} for token, vector in zip(tokens, vectors, strict=True)]
    pipe.load_textual_inversion(pairs, tokenizer=tokenizer, text_encoder=encoder)
    letters = "".join(f"\\x{{{ord(each):x}}}" for each in word)
    spelt = Regex(f"(?i)(?<![a-z0-9]){letters}(?![a-z0-9])")
    backend, replace = tokenizer.backend_tokenizer, normalizers.Replace(spelt, "".join(tokens))
    backend.normalizer = normalizers.Sequence([replace, *filter(None, [backend.normalizer])])
    # With its oldest configuration CLIP pools at the highest id, which is now a new token's.
    if getattr(model := getattr(encoder, "text_model", encoder), "eos_token_id", None) == 2:
        model.eos_token_id = tokenizer.eos_token_id


@error_field("ip_adapter")
def _check_ip_adapter(name: str, spec: PipelineSpec, cls: type) -> None:
    """Raise unless a pipeline of class `cls` can load the IP-Adapter `name`.

    If `spec` has no image encoder, add the one stored beside the adapter. Otherwise diffusers would
    look for it itself, and might load an unsafe pickle file.
    """
    if not hasattr(cls, "load_ip_adapter"):
        raise ModelError(f"{spec.cls.__name__} takes no IP-Adapter. Leave it out.")
    source = locate(name, "IP-Adapter")
    with load_errors(name, "IP-Adapter"):
        if not (source.file and source.file.suffix == ".safetensors"):
            raise ValueError("name its .safetensors file, as in owner/repo/folder/file.safetensors")
        read_header(source.file)
    if "image_encoder" in spec.components:
        return
    try:
        if "vit-h" in source.file.name and Path(source.repo, source.subfolder).name != "models":
            raise ValueError("the one beside it is another")
        spec.replace("image_encoder", source.child("image_encoder"))
    except (OSError, ValueError) as error:
        raise ModelError(
            f"Cannot tell the image encoder of {name}. Name it, as in --part "
            "image_encoder=h94/IP-Adapter/models/image_encoder"
        ) from error


@error_field("ip_adapter")
def _load_ip_adapter(pipe: Pipeline, name: str) -> None:
    file = locate(name, "IP-Adapter").file
    assert file
    try:
        with BUILD_LOCK, load_errors(name, "IP-Adapter"):
            pipe.load_ip_adapter(str(file.parent), weight_name=file.name, subfolder="")
    except (KeyError, RuntimeError) as error:
        raise ModelError(
            f"The IP-Adapter {name!r} is for another model. Choose its own."
        ) from error
