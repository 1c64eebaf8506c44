import functools
import math
import random
import re

import pytest

from diffattn import DiffAttnError
from diffattn.prompts import markup, markup_checks

GRAMMARS = ("explicit", "a1111", "compel")
parse_explicit, parse_a1111, parse_compel = (
    functools.partial(markup.parse, grammar=each) for each in GRAMMARS
)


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
        ("(cat:1.5)(dog:0.5)", "cat dog", [("cat", 1.5), ("dog", 0.5)]),
        ("(猫:1.5)(狗:0.5)", "猫狗", [("猫", 1.5), ("狗", 0.5)]),
        ("(score_9:2) (4k60:2)", "score_9 4k60", [("score_9", 2), ("4k60", 2)]),
    ],
)
def test_explicit_weights(prompt, text, marks):
    assert parsed(parse_explicit, prompt) == (text, marks)


@pytest.mark.parametrize(
    "prompt",
    [
        "",
        "c++ (oil) [sic] 18+",
        "a cat (sitting), ratio 16:9, a smiley :)",
        "(height: 1.8 m) (cats: 2, dogs too) (at 10:30, sunny) (size:4x6) (iso:100, grainy)",
        "f:1.4, aperture: 1.4, age:25 (16：9) (lens:8mm) (sizes: 1,2,3)",
        r"¯\_(ツ)_/¯ std::map, at night -- alone, fill the ___ in",
        '{"subject": {"name": "cat", "size":1.5}}',
        "(16:9) at (10:30) [4:3]",
        "(open",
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
        (r"\(cat\)", "(cat)", []),
        (r"a\b\\c", r"ab\c", []),
        ("(a)(b)", "ab", [("ab", 1.1)]),
        ("(a:1e2)", "a:1e2", [("a:1e2", 1.1)]),
        ("([a)b]", "a b", [("b", 0.9091)]),
    ],
)
def test_automatic1111_grammar(prompt, text, marks):
    assert parsed(parse_a1111, prompt) == (text, marks)


@pytest.mark.parametrize("parse", [parse_explicit, parse_a1111])
@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("a cat <lora:style:0.8>", "LoRA tag"),
        ("(cat:-1)", "no usable weight"),
        ("(cat:1.2.3)", "no usable weight"),
        ("((cat:9999):9999)", "The most is"),
    ],
)
def test_unsupported_markup_is_named(parse, prompt, message):
    with pytest.raises(DiffAttnError, match=message):
        parse(prompt)


@pytest.mark.parametrize(
    ("prompt", "grammar", "message"),
    [
        ("a [cat:dog:0.5]", "explicit", "scheduling.*grammar=a1111"),
        ("a [cat:10]", "explicit", "scheduling"),
        ("a [cat|dog]", "explicit", "alternation"),
        ("a cat AND a dog", "a1111", "composition"),
        ('("a", "b").blend(1, 1)', "compel", "blending"),
        ('("a", "b").and()', "compel", "conjunction"),
        ("a cat.swap(dog)", "compel", "swapping"),
        ("(cat)-1.5", "compel", "no usable weight"),
        ("cat" + "+" * 5000, "compel", "The most is"),
    ],
)
def test_what_a_grammar_cannot_honour_is_refused_by_name(prompt, grammar, message):
    with pytest.raises(DiffAttnError, match=message):
        markup.parse(prompt, grammar)


@pytest.mark.parametrize(
    ("prompt", "text", "marks"),
    [
        ("a cat++, a dog--", "a cat, a dog", [("cat", 1.21), ("dog", 0.81)]),
        ("(two words)1.3 (more)+", "two words more", [("two words", 1.3), ("more", 1.1)]),
        ("(a red+ cat)2", "a red cat", [("a", 2), ("red", 2.2), ("cat", 2)]),
        ("(cat) a t-shirt+", "cat a t-shirt", [("t-shirt", 1.1)]),
        (r"\(cat\)+ (dog", "(cat)+ (dog", []),
        ("1+1 a+b well-known [cat]", "1+1 a+b well-known [cat]", []),
    ],
)
def test_compel_grammar(prompt, text, marks):
    assert parsed(parse_compel, prompt) == (text, marks)


@pytest.mark.parametrize(
    ("prompt", "steps"),
    [
        ("[a:b:2]", "a,a,b,b"),
        ("[a:b:0.25]", "a,b,b,b"),
        ("[a:b:1.0]", "a,a,a,a"),
        ("x[ a: 3 ]", "x,x,x,x a"),
        ("x[ a::1]", "x a,x,x,x"),
        ("[a|b|]c", "ac,bc,c,ac"),
        ("[[a|b]:[c:d:3]:2]", "a,b,c,d"),
        ("[(a:2):b:1]", "a,b,b,b"),
        ("([a:b:1]:2)", "a,b,b,b"),
    ],
)
def test_schedules_and_alternation(prompt, steps):
    marked = parse_a1111(prompt)
    assert ",".join(marked.at(step, 4).text for step in range(4)) == steps


@pytest.mark.parametrize(
    ("prompt", "grammar", "owner"),
    [
        ("a cat++", "explicit", "compel"),
        ("(a cat)1.3", "a1111", "compel"),
        ("((cat))", "explicit", "a1111"),
        ("(cat:1.3)", "compel", "a1111"),
    ],
)
def test_another_grammars_markup_is_refused_with_that_grammars_name(prompt, grammar, owner):
    with pytest.raises(DiffAttnError, match=f"grammar={owner}"):
        markup.parse(prompt, grammar)
    assert markup.parse(prompt, owner).spans


@pytest.mark.parametrize("parse", [parse_explicit, parse_a1111])
@pytest.mark.parametrize(
    "typed",
    ["(red:1,5)", "（red：1.5）", "(red：1.5)", "（red:1.5)", "（red： １．５）", "(red: 1，5 )"],
)
def test_weights_as_people_type_them_act(parse, typed):
    assert parsed(parse, f"(a {typed} cat:2)") == parsed(parse, "(a (red:1.5) cat:2)")


MISTYPED = [
    *("(red:1.5, blue:0.5)", "(red: 2, blue: 3)", "(red:1.5 circle)", "(red:1, 5)", "(red:1.4x)"),
    *("(red:1.4", "a (red: 1.4 circle", "red:2)", "red:1.4, blue", "(red):1.4", "(red:1.4]"),
    *("(red:150%)", "(red;1.4)", "(red=1.4)", "(red:1,500)", "（red：1.5，blue：0.5）"),
]
FOREIGN = {
    "{red|blue}": "random choice",
    "a __colours/warm__ cat": "wildcard",
    "a photo of {prompt}": "placeholder",
    "{{red}}": "NovelAI",
    "1.5::red::": "NovelAI",
    "red::2 blue::1": "Midjourney",
    "embedding:name": "--embedding",
    "a red circle --n blue --w 64 --d 7": "'--n' is an option",
    "a cat —ar 16:9": "an option",
    "<random:red,blue>": "SwarmUI",
    "a cat ADDCOL a dog": "a keyword of Regional Prompter",
    "a cat Negative prompt: blurry": "--negative",
}


@pytest.mark.parametrize("parse", [parse_explicit, parse_a1111])
@pytest.mark.parametrize("prompt", MISTYPED)
def test_a_mistyped_weight_is_refused(parse, prompt):
    with pytest.raises(DiffAttnError, match=r"backslash before the '[:：;=]'"):
        parse(prompt)


@pytest.mark.parametrize("grammar", GRAMMARS)
@pytest.mark.parametrize("prompt", FOREIGN)
def test_other_tools_markup_is_refused_by_name(prompt, grammar):
    with pytest.raises(DiffAttnError, match=FOREIGN[prompt]):
        markup.parse(prompt, grammar)


@pytest.mark.parametrize("prompt", [*FOREIGN, "(red:1,5)", "red:1.4", "((cat))", "Disney+"])
def test_a_backslash_makes_markup_text(prompt):
    assert parsed(parse_explicit, markup_checks.escaped(prompt, "explicit")) == (prompt, [])


def test_both_ends_of_a_bracket_may_be_escaped():
    typed = r"\{a|b\} \[c|d\] \(\(e\)\) \(f:1,5\) \<lora:g>"
    assert parsed(parse_explicit, typed) == (typed.replace("\\", ""), [])


WORDS = ["cat", "16:9", "C++", "score_9", "t-shirt", "猫", "кошка", "قطة", "naïve", "🐈", "3.5"]


@pytest.mark.parametrize("grammar", GRAMMARS)
def test_words_emoticons_and_loose_brackets_keep_every_word(grammar):
    draw = random.Random(0)
    for _ in range(300):
        pieces = draw.choices([*WORDS, ":)", ":(", ";)", "(", ")", "^_^", "<3", ","], k=12)
        text = markup.parse(" ".join(pieces), grammar).text
        assert [x for x in text.split() if x in WORDS] == [x for x in pieces if x in WORDS]


@pytest.mark.parametrize("grammar", GRAMMARS)
def test_nested_weights_multiply(grammar):
    draw, form = random.Random(1), "({}){}" if grammar == "compel" else "({}:{})"

    def tree(depth, outer):
        if depth == 0 or draw.random() < 0.3:
            return (word := draw.choice(["cat", "score_9", "кошка"])), [(word, outer)]
        weight = draw.choice([0.0, 0.5, 1.25, 2.0])
        parts = [tree(depth - 1, outer * weight) for _ in range(draw.randint(1, 3))]
        text = form.format(" ".join(text for text, _ in parts), weight)
        return text, [each for _, words in parts for each in words]

    for _ in range(200):
        prompt, expected = tree(4, 1.0)
        text, spans = markup.parse(prompt, grammar)
        assert expected == [
            (word[0], math.prod(x.weight for x in spans if x.start <= word.start() < x.stop))
            for word in re.finditer(r"\S+", text)
        ]


@pytest.mark.parametrize("grammar", GRAMMARS)
def test_any_text_is_parsed_or_refused(grammar):
    draw, signs, read = random.Random(2), [*"()[]:|\\+-.,<> \n10a猫", "BREAK", "1.5"], 0
    for _ in range(3000):
        try:
            marked = markup.parse("".join(draw.choices(signs, k=draw.randint(0, 20))), grammar)
            marked = marked.at(1, 3) if marked.at else marked
        except DiffAttnError:
            continue
        read += 1
        places = [n for span in marked.spans for n in span[:2]]
        assert places == sorted(places)
        assert all(0 <= n <= len(marked.text) for n in places)
    assert read > 2500
