"""Finding the tokens of words."""

import gzip
import importlib.metadata

import pytest
import torch
import transformers

import diffattn
from diffattn import DiffAttnError, Emphasis, Reweight
from diffattn.extend import SelectiveProcessor
from diffattn.prompts.chunking import cutting
from diffattn.prompts.words import Marked, occurrences
from tests import tiny


def positions(name, prompt, word, pipe=None, **arguments):
    """The word's positions in the text, as a processor is told them."""
    found = []

    class Finder(SelectiveProcessor):
        def required_words(self):
            return [word]

        def edits(self, call):
            if call.layer.kind != "self":
                found.append([key - call.text.start for key in call.find([word]).positions])
            return ()

    pipe = pipe or tiny.shared_pipe(name)
    with diffattn.attach(pipe, Finder()):
        tiny.CASES[name].run(pipe, prompt, num_inference_steps=1, **arguments)
    return found[0]


@pytest.mark.parametrize(
    ("word", "text", "expected"),
    [
        ("cat", "A Cat beside a cat, category", [(2, 5), (15, 18)]),
        ("cat#2", "a cat beside a cat", [(15, 18)]),
        ("cat#3", "a cat beside a cat", []),
        ("no#2", "pencil no#2", [(7, 11)]),
        ("green apples", "green\n apples", [(0, 13)]),
        ("c++", "c++ and abc++", [(0, 3)]),
        ("猫", "一只猫和狗", [(2, 3)]),
    ],
)
def test_whole_words_in_any_case(word, text, expected):
    assert [span[:2] for span in occurrences(word, Marked(text))] == expected


def test_a_word_is_found_in_every_stream():
    t5 = tiny.CLIP_LENGTH
    assert positions("sd3", "a horse and a cat", "horse") == [2, t5 + 1, t5 + 2]
    assert positions("sd3", "a cat", "cat", prompt_3="the brown cat") == [2, t5 + 2]
    assert positions("flux", "a cat", "cat", prompt_2="the brown cat") == [2]
    assert positions("sdxl", "a cat", "cat", prompt_2="the brown cat") == [2, 3]


def test_a_word_cut_from_one_stream_is_still_found_in_another():
    with cutting():
        found = positions("sd3", "a " * 20 + "cat", "cat", max_sequence_length=30)
    assert found == [tiny.CLIP_LENGTH + 20]


def test_words_survive_the_pipelines_cleaning():
    assert positions("wan", "  a   cow &amp;amp;\n a cat ", "cat") == [5]


def test_textual_inversion_covers_its_vectors_and_shifts_later_words():
    pipe = tiny.CASES["sd"].pipe()
    pipe.text_encoder.resize_token_embeddings(len(pipe.tokenizer))
    pipe.load_textual_inversion({"<toy>": torch.randn(2, 16)})
    assert positions("sd", "a <toy> beside a cat", "<toy>", pipe) == [2, 3]
    assert positions("sd", "a <toy> beside a cat", "cat", pipe) == [6]


def test_a_pipeline_that_encodes_other_text_is_refused():
    pipe = tiny.CASES["sd"].pipe()
    encode = pipe.encode_prompt
    pipe.encode_prompt = lambda prompt, *args, **kwargs: encode(f"dark {prompt}", *args, **kwargs)
    with pytest.raises(DiffAttnError, match="token positions"):
        positions("sd", "a cat", "cat", pipe)


def test_with_embeddings_words_are_given_as_positions():
    case, pipe = tiny.CASES["sd"], tiny.shared_pipe("sd")
    embeddings = pipe.encode_prompt(tiny.PROMPT, "cpu", 1, False)[0]
    with diffattn.attach(pipe, Reweight({"cow": 4})):
        expected = case.run(pipe)
        with pytest.raises(DiffAttnError, match="embeddings"):
            case.run(pipe, None, prompt_embeds=embeddings)
    with diffattn.attach(pipe, Reweight({3: 4}), Emphasis()):
        assert torch.equal(case.run(pipe, None, prompt_embeds=embeddings), expected)


def test_a_weight_marks_one_occurrence():
    case, pipe = tiny.CASES["flux"], tiny.shared_pipe("flux")
    with diffattn.attach(pipe, Emphasis()):
        marked = case.run(pipe, "a cat beside a (cat:3)")
    with diffattn.attach(pipe, Reweight({"cat#2": 3})):
        assert torch.equal(case.run(pipe, "a cat beside a cat"), marked)


def real_t5():
    try:
        return transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    except OSError:
        pytest.skip("needs to download google-t5/t5-small")


def real_clip():
    try:
        file = importlib.metadata.distribution("open_clip_torch").locate_file(
            "open_clip/bpe_simple_vocab_16e6.txt.gz"
        )
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs CLIP's vocabulary: pip install --no-deps open_clip_torch")
    from tokenizers.pre_tokenizers import ByteLevel

    merges = [
        tuple(line.split())
        for line in gzip.decompress(file.read_bytes()).decode().split("\n")[1:48895]
    ]
    letters = sorted(ByteLevel.alphabet())
    pieces = [
        *letters,
        *(f"{c}</w>" for c in letters),
        *map("".join, merges),
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    return transformers.CLIPTokenizer(
        vocab={p: n for n, p in enumerate(pieces)}, merges=merges, model_max_length=77
    )


@pytest.mark.parametrize(("name", "tokenizer"), [("sd", real_clip), ("wan", real_t5)])
def test_real_tokenizers(name, tokenizer):
    pipe = tiny.CASES[name].pipe()
    pipe.tokenizer = tokenizer()
    pipe.text_encoder.resize_token_embeddings(len(pipe.tokenizer), mean_resizing=False)
    prompt = "A Café's axolotl, green apples (16:9) and a category of cat."
    ids = pipe.tokenizer(prompt).input_ids
    longer = {"max_sequence_length": 40} if name == "wan" else {}
    for word in ("café", "axolotl", "green apples", "cat"):
        found = positions(name, prompt, word, pipe, **longer)
        assert pipe.tokenizer.decode([ids[n] for n in found]).lower() == word
