"""Finding a prompt among token ids, and its row among the denoiser's text."""

import pytest
import transformers

import diffattn
from diffattn.extend import Processor
from diffattn.prompts import tracing
from tests.tiny.text import llm_tokenizer, t5_tokenizer
from tests.tiny.undescribed import UNDESCRIBED

CHAT = "<|im_start|>system\nthe cow and a cat<|im_end|>\n<|im_start|>user\n{}<|im_end|>\nassistant"
TOKENIZERS = {"bytes": transformers.ByT5Tokenizer, "llm": llm_tokenizer}


def found_in(text, prompt, tokenizer):
    ids = tokenizer(text).input_ids
    return ids, tracing.find_prompt(prompt, tracing.decode(ids, tokenizer))


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.parametrize("prompt", ["the cow", "a  Spotted cow", "一只猫 and a cow", "cow 🐄!"])
def test_a_prompt_is_found_behind_an_instruction_with_its_words(prompt, tokenizer):
    tokenizer = TOKENIZERS[tokenizer]()
    ids, found = found_in(CHAT.format(prompt), prompt, tokenizer)
    own = [n for n, span in found.tokens.items() if prompt[span.start : span.stop] in "cow"]
    assert tokenizer.decode([ids[n] for n in own[-3:] if own]).strip().endswith("cow")
    assert tokenizer.decode(ids[: min(found.tokens)]).endswith("user\n")
    assert tokenizer.decode(ids[max(found.tokens) + 1 :]).startswith("<|im_end|>")
    assert not found.is_cut


def test_a_prompt_that_was_cleaned_or_cut_is_found_and_another_is_not():
    tokenizer, prompt = t5_tokenizer(), "a spotted cow, é and a brown horse"
    ids, found = found_in("a spotted cow é and a brown", prompt, tokenizer)
    words = {prompt[slice(*span[:2])]: tokenizer.decode(ids[n]) for n, span in found.tokens.items()}
    assert (words["cow"], words["brown"], found.is_cut) == ("cow", "brown", True)
    assert found_in("green apples beside a cat", prompt, tokenizer)[1] is None


class Rows(Processor):
    def edits(self, call):
        SEEN.append([(row.part, row.prompt) for row in call.batch.rows])
        return ()


SEEN = []


@pytest.mark.parametrize("negative", ["", "a cow", "a cow and a dark cat", "blurry"])
def test_a_negative_prompt_may_be_part_of_a_positive_one_or_hold_it(negative):
    job = UNDESCRIBED["auraflow"]
    pipe = job.pipe()
    with diffattn.attach(pipe, Rows()):
        job.run(pipe, ["a cow and a horse", "a cow and a"], negative)
    assert [part for part, _ in SEEN[-1]] == ["negative"] * 2 + ["positive"] * 2
    assert SEEN[-1][2:] == [("positive", 0), ("positive", 1)]
