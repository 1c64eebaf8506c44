import pytest

from diffattn import DiffAttnError
from diffattn.core.prompts.markup import parse_a1111, parse_explicit


def parsed(parse, prompt):
    marked = parse(prompt)
    return marked.text, [(mark.text, round(mark.weight, 4)) for mark in marked.marks()]


@pytest.mark.parametrize(
    ("prompt", "text", "marks"),
    [
        ("a (red:1.4) cat", "a red cat", [("red", 1.4)]),
        ("(a (b:2): 1.5 )", "a b", [("a", 1.5), ("b", 3)]),
        ("(a (small) cat:0)", "a (small) cat", [("a (small) cat", 0)]),
        ("((cat:.5))", "(cat)", [("cat", 0.5)]),
        ("(1990:1.3) (cat:1)", "1990 cat", [("1990", 1.3)]),
        (r"\(cat:2\)", "(cat:2)", []),
    ],
)
def test_explicit_weights(prompt, text, marks):
    assert parsed(parse_explicit, prompt) == (text, marks)


@pytest.mark.parametrize(
    "prompt",
    [
        "",
        "c++ (oil) [sic] {x}",
        "(16:9) at (10:30) [4:3]",
        "(open",
        "shut:2)",
        ":) a\\b",
        "(note: red)",
        "SALT AND PEPPER",
    ],
)
def test_ordinary_text_is_left_alone(prompt):
    assert parsed(parse_explicit, prompt) == (prompt, [])


@pytest.mark.parametrize(
    ("prompt", "text", "marks"),
    [
        ("a (red) cat", "a red cat", [("red", 1.1)]),
        ("((cat))", "cat", [("cat", 1.21)]),
        ("[cat]", "cat", [("cat", 0.9091)]),
        ("((cat: 1.5 ))", "cat", [("cat", 1.65)]),
        ("(a (b:2):1.5)", "a b", [("a", 1.5), ("b", 3)]),
        ("(cat", "cat", [("cat", 1.1)]),
        ("cat:1.5)", "cat:1.5)", []),
        (r"\(cat\)", "(cat)", []),
        (r"a\b\\c", r"ab\c", []),
        ("(a)(b)", "ab", [("ab", 1.1)]),
        ("(a:1e2)", "a:1e2", [("a:1e2", 1.1)]),
        ("([a)b]", "ab", [("b", 0.9091)]),
    ],
)
def test_automatic1111_grammar(prompt, text, marks):
    assert parsed(parse_a1111, prompt) == (text, marks)


@pytest.mark.parametrize("parse", [parse_explicit, parse_a1111])
@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("a cat <lora:style:0.8>", "LoRA tag"),
        ("a cat BREAK a dog", "chunk break"),
        ("a [cat:dog:0.5]", "scheduling"),
        ("a [cat:10]", "scheduling"),
        ("a [cat|dog]", "alternation"),
        ("(cat:-1)", "no usable weight"),
        ("(cat:1.2.3)", "no usable weight"),
        ("((cat:9999):9999)", "The most is"),
    ],
)
def test_unsupported_markup_is_named(parse, prompt, message):
    with pytest.raises(DiffAttnError, match=message):
        parse(prompt)
