"""Tiny tokenizers and text encoders."""

import json
import string

import tokenizers
import transformers as t

WORDS = "a an and the cow horse cat spotted brown green apples beside blurry dark".split()  # noqa: SIM905
PROMPT = "a spotted cow and a brown horse"
NEGATIVE = "blurry dark"
CLIP_LENGTH, T5_LENGTH = 14, 12
LETTERS = string.ascii_lowercase + string.digits + string.punctuation


def clip_tokenizer():
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(end_of_word_suffix="</w>"))
    trainer = tokenizers.trainers.BpeTrainer(end_of_word_suffix="</w>", show_progress=False)
    bpe.train_from_iterator(WORDS, trainer)
    # The trainer breaks ties at random, so number the whole words first.
    whole = [f"{word}</w>" for word in WORDS]
    pieces = [*whole, *LETTERS, *(f"{letter}</w>" for letter in LETTERS), *bpe.get_vocab()]
    vocab = {
        piece: n
        for n, piece in enumerate(dict.fromkeys(["<|startoftext|>", "<|endoftext|>", *pieces]))
    }
    merges = [tuple(pair) for pair in json.loads(bpe.to_str())["model"]["merges"]]
    return t.CLIPTokenizer(vocab=vocab, merges=merges, model_max_length=CLIP_LENGTH)


def t5_tokenizer(**options):
    # "horse" takes two tokens.
    words = [(f"▁{word}", -1.0) for word in WORDS if word != "horse"] + [
        ("▁hor", -1.0),
        ("se", -1.0),
    ]
    letters = [(letter, -5.0) for letter in "▁" + LETTERS + string.ascii_uppercase]
    return t.T5Tokenizer(
        vocab=[("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *words, *letters],
        extra_ids=0,
        **options,
    )


def clip(cls=t.CLIPTextModel, width=16):
    sizes = {"hidden_size": width, "intermediate_size": 16, "projection_dim": 8, "vocab_size": 300}
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    return cls(
        t.CLIPTextConfig(
            num_hidden_layers=2, num_attention_heads=2, initializer_factor=5.0, **sizes, **ids
        )
    )


def t5(cls=t.T5EncoderModel):
    return cls(
        cls.config_class(vocab_size=200, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    )


def two_clips():
    return {
        "text_encoder": clip(t.CLIPTextModelWithProjection, 8),
        "text_encoder_2": clip(t.CLIPTextModelWithProjection, 8),
        "tokenizer": clip_tokenizer(),
        "tokenizer_2": clip_tokenizer(),
    }


CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if m.content is string else m.content[0].text }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def llm_tokenizer(bos=False, **options):
    """Byte-level, so that a word has another token after a space. "horse" takes two."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    words = [
        *(word for word in WORDS if word != "horse"),
        "hor",
        "se",
        "system",
        "user",
        "assistant",
    ]
    pieces = [(space + word, -1.0) for word in words for space in ("", "Ġ") if space + word != "a"]
    specials = ["<pad>", "<bos>", "<|im_start|>", "<|im_end|>"]
    letters = [(letter, -5.0) for letter in sorted(byte_level.alphabet())]
    model = tokenizers.Tokenizer(
        tokenizers.models.Unigram([*((each, 0.0) for each in specials), *pieces, *letters])
    )
    model.pre_tokenizer = byte_level(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    model.add_special_tokens(specials)
    if bos:
        model.post_processor = tokenizers.processors.TemplateProcessing(
            single="<bos> $A", special_tokens=[("<bos>", 1)]
        )
    return t.PreTrainedTokenizerFast(
        tokenizer_object=model, pad_token="<pad>", chat_template=CHAT, **options
    )


def llm(cls=t.Qwen3Model):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 320, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return cls(cls.config_class(num_hidden_layers=2, initializer_range=0.5, **sizes, **heads))
