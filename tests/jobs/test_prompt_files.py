"""What `diffattn batch --dry-run` makes of a file."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from diffattn.recipe import limits
from tests import FROZEN, ROOT
from tests.command import command  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CLEAN = 'prompt,seed,guidance\n"a café, at “night”",1,7.5\na naïve cat,2,\n'
SEMICOLONS = "prompt;seed;guidance\na café, at “night”;1;7,5\na naïve cat;2;\n"
TABS = SEMICOLONS.replace(";", "\t")
ROWS = [
    {"prompt": "a café, at “night”", "seed": 1, "guidance": 7.5},
    {"prompt": "a naïve cat", "seed": 2, "guidance": None},
]
YAML = "- {prompt: 'a café, at “night”', seed: 1, guidance: 7.5}\n- {prompt: a naïve cat, seed: 2}"
LINES = "\n".join(map(json.dumps, ROWS))


@pytest.fixture
def dry_run(diffattn):
    def run(name, content, *options):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return diffattn("batch", name, "--out", "out", "--dry-run", *options)

    return run


@pytest.fixture
def jobs(dry_run):
    def run(*arguments):
        status, printed = dry_run(*arguments)
        assert status == 0, printed
        assert not Path("out").exists()
        return [json.loads(line) for line in printed.splitlines()]

    return run


def column(jobs, key):
    return [job.get(key) for job in jobs]


def test_a_clean_table(jobs):
    found = jobs("a.csv", CLEAN)
    assert [{key: job.get(key) for key in ROWS[0]} for job in found] == ROWS


SAVED = {
    "byte-order mark": ("a.csv", CLEAN.encode("utf-8-sig")),
    "UTF-16": ("a.csv", CLEAN.encode("utf-16")),
    "UTF-16 unmarked": ("a.csv", CLEAN.encode("utf-16-be")),
    "UTF-32": ("a.csv", CLEAN.encode("utf-32")),
    "Windows": ("a.CSV", CLEAN.replace("\n", "\r\n").encode("cp1252") + b"\x1a"),
    "old Mac line ends": ("a.csv", CLEAN.replace("\n", "\r")),
    "semicolons": ("a.csv", SEMICOLONS),
    "sep line": ("a.csv", "sep=;\n" + SEMICOLONS),
    "TSV": ("a.tsv", TABS),
    "Excel's Unicode text": ("a.txt", TABS.replace("\n", "\r\n").encode("utf-16")),
    "code fence": ("a.csv", f"```csv\n{CLEAN}```\n"),
    "exponent": ("a.csv", CLEAN.replace(",1,", ",1E+00,")),
    "CSV as .txt": ("a.txt", CLEAN),
    "JSON as .txt": ("a.txt", json.dumps(ROWS, indent=2)),
    "JSON Lines as .txt": ("a.txt", LINES),
    "title with a comma": ("a.csv", "Prompts, final\nby me\n" + CLEAN),
    "header": ("a.csv", CLEAN.replace("prompt,seed,guidance", ' Prompt , "SEED" ,Guidance Scale')),
    "blank rows": ("a.csv", "\n,,\n" + CLEAN.replace("\n", "\n \n,,\n")),
    "title": ("a.csv", "Prompts;;\nFor Monday, final;;\n;;\n" + SEMICOLONS),
    "padding": ("a.csv", SEMICOLONS.replace("\n", ";;\n")),
    "unquoted commas": ("a.csv", CLEAN.replace('"', "")),
    "quoted decimal comma": ("a.csv", CLEAN.replace("7.5", '"7,5"')),
    "seeds as floats": ("a.csv", CLEAN.replace(",1,", ",1.0,")),
    "two files joined": ("a.csv", CLEAN.replace("a naïve", "\ufeffprompt,seed,guidance\na naïve")),
    "JSON": ("a.json", json.dumps(ROWS).replace("null", "NaN").encode("utf-16")),
    "JSON Lines": ("a.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n")),
    "JSON Lines as .json": ("a.json", LINES),
    "YAML": ("a.yml", YAML.encode("cp1252")),
}


@pytest.mark.parametrize("how", SAVED)
def test_files_as_people_save_them_give_the_same_jobs(jobs, how):
    assert jobs(*SAVED[how]) == jobs("clean.csv", CLEAN)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("красный круг на белом фоне и синий квадрат и жёлтая звезда", "cp1251"),
        ("白い背景に赤い丸\n夜の街を歩いている猫の写真", "cp932"),
        ("Größe und Übermaß\ncoração e ação, 20 °C", "cp1252"),
    ],
)
def test_code_pages_are_detected_and_named(jobs, text, encoding):
    with pytest.warns(UserWarning, match=f"is read as .*{encoding[2:]}: '{text[:5]}"):
        assert column(jobs("a.txt", text.encode(encoding)), "prompt") == text.split("\n")


def test_an_encoding_can_be_named(jobs):
    assert jobs("a.txt", "kočka".encode("cp1250"), "--encoding", "cp1250")[0]["prompt"] == "kočka"


def test_a_damaged_byte_is_not_passed_over(dry_run):
    damaged = "a café, at “night”\n".encode() + b"\xff"
    assert "cannot be read as utf-8" in dry_run("a.txt", damaged, "--encoding", "utf-8")[1]
    with pytest.warns(UserWarning, match="is not UTF-8"):
        dry_run("a.txt", damaged)


def test_text_stays_text(jobs):
    prompts = ['"Night", by a cat', "#1 mug; 16:9", "a\u2028b\x0cc", "=1+1", "text", "007"]
    assert column(jobs("a.txt", "\n\n".join(prompts)), "prompt") == prompts
    assert column(jobs("a.csv", 'Prompt\na, b, 3\n"c, d"'), "prompt") == ["a, b, 3", "c, d"]
    bracketed = ['["a cat"] at night', r"\{a|b} BMW", "<b>", "a" + ".b" * 50]
    for first in bracketed:
        assert column(jobs("a.txt", f"{first}\nb"), "prompt") == [first, "b"]
    assert column(jobs("a.toml", f"prompts = {json.dumps(bracketed)}"), "prompt") == bracketed
    scalars = ["no", "1984", "1.50", "16:9", "true", "2024-01-01", "010"]
    assert column(jobs("a.yaml", "\n".join(f"- {each}" for each in scalars)), "prompt") == scalars


@pytest.mark.parametrize(
    "prompts",
    [
        ['"OPEN" on a blue square', 'a sign, "SHUT"', '"A"', 'say ""hi""'],
        ['"never closed', "a cat"],
        ['"from here', "a cat", 'to 5"'],
    ],
)
def test_quotes_in_an_unquoted_tab_separated_file_stay_as_written(jobs, prompts):
    text = "Prompt\tCategory\n" + "".join(f"{each}\tWriting\n" for each in prompts)
    with pytest.warns(UserWarning, match="quotes are kept as text"):
        assert column(jobs("a.tsv", text), "prompt") == prompts


def test_a_spreadsheets_tab_separated_file_is_unquoted(jobs):
    text = 'prompt\tseed\n"""OPEN"" on\na square"\t1\n"a, b"\t2'
    assert column(jobs("a.tsv", text), "prompt") == ['"OPEN" on\na square', "a, b"]
    assert column(jobs("a.tsv", 'prompt\n"OPEN" on it, big'), "prompt") == ['"OPEN" on it, big']


def test_the_first_usable_header_wins(jobs):
    assert column(jobs("a.csv", "text\na cat\nprompt\nb"), "prompt") == ["a cat", "prompt", "b"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "prompt,id\na,1\nPrompt, ID\nb,2"),
        ("a.txt", "1. a\n2) b"),
        ("a.txt", "# Ideas\n- a\n-----\n  • b"),
        ("a.txt", "// mine\na\n# c\nb"),
    ],
)
def test_repeated_headers_comments_and_bullets_are_left_out(jobs, name, text):
    assert column(jobs(name, text), "prompt") == ["a", "b"]


def test_prompts_that_only_resemble_such_rows_stay(jobs):
    prompts = ["1. FC Köln", "-5 degrees", "total eclipse", "Total."]
    assert column(jobs("a.txt", "\n".join(prompts)), "prompt") == prompts


@pytest.mark.parametrize(
    "text",
    ["prompt,negative\na,b", "prompt, negative\na, b", 'prompt,negative,seed\n"a", b'],
)
def test_a_plain_delimiter_starts_the_next_cell(jobs, text):
    assert column(jobs("a.csv", text), "negative") == ["b"]


def test_yaml_comments_are_still_comments(jobs):
    text = "steps: 2 #few\nprompts: #mine\n- çà et là # first\n- 'in #ff0000' #red\n- no#1"
    assert column(jobs("a.yaml", text), "prompt") == ["çà et là", "in #ff0000", "no#1"]


def test_markup_is_text_without_emphasis(jobs):
    prompt = "{a|b} --n c"
    assert column(jobs("a.txt", prompt, "--no-emphasis"), "prompt") == [prompt]


def test_a_second_prompt_is_a_column_whose_words_are_found(jobs):
    (job,) = jobs("a.csv", "prompt,prompt_2,use\na cat,in oil,reweight:oil=2")
    assert job["args"] == {"prompt_2": "in oil"}


def test_a_swept_method_keeps_its_commas(jobs):
    sweep = "processors=none,deleak:a,b,piecewise,reweight:a=2,b=3"
    none, deleak, piecewise, reweight = column(jobs("a.txt", "a b", "--sweep", sweep), "processors")
    assert (none, piecewise[0]["name"]) == ([], "Piecewise")
    assert (deleak[0]["subjects"], reweight[0]["weights"]) == (["a", "b"], {"a": 2, "b": 3})


def test_columns_that_sound_like_settings_act(jobs):
    Path("a.png").touch()
    text = (
        "prompt,sampler_name,scheduler,denoise,clip_skip,filename,image,args\n"
        "a,dpmpp_2m,karras,0.4,2,one,a.png,eta=1\nb,k_euler_ancestral,normal,1,,,,"
    )
    first, second = jobs("a.csv", text)
    assert (first["scheduler"], first["strength"]) == ("dpmpp_2m karras", 0.4)
    assert (first["args"], first["filename"]) == ({"eta": 1, "a1111_clip_skip": 2}, "one")
    assert (second.get("strength"), first["metadata"], second["metadata"]) == (None, {}, {})


def test_a_swept_word_replaces_its_weight_however_that_was_given(jobs):
    uses = ("--use", "reweight:Red  Cat=2", "--use", "reweight:dog=5")
    found = jobs("a.txt", "a red cat, a dog", *uses, "--sweep", "reweight.red cat=3,4")
    assert [column(job["processors"], "weights") for job in found] == [
        [{"Red  Cat": weight}, {"dog": 5}] for weight in (3, 4)
    ]


def test_the_texts_that_a1111_keeps_beside_its_pictures_are_jobs(jobs):
    text = "a\nb\nNegative prompt: c\nSteps: 2, Seed: 1, Model: m\n\nd\nSteps: 3, Seed: 2\n"
    with pytest.warns(UserWarning, match="Not carried over: Model: m"):
        found = jobs("a.txt", text)
    assert [(x["prompt"], x["steps"], x["seed"]) for x in found] == [("a\nb", 2, 1), ("d", 3, 2)]


def test_a_stored_recipe_as_a_prompt_file_stays_cut(jobs):
    manifest = (FROZEN / "batch-1/out/manifest.jsonl").read_text()
    stored = json.loads(manifest.splitlines()[0])["recipe"]
    assert column(jobs("a.json", json.dumps(stored)), "chunks") == [False]
    assert column(jobs("a.json", '{"prompt": "a"}'), "chunks") == [True]


def test_rows_override_options_and_options_the_top_of_the_file(jobs):
    Path("base.yaml").write_text("{steps: 1, guidance: 1, fps: 1, frames: 1}")
    text = """
        guidance: 2
        fps: 2
        frames: 2
        prompts:
          - &first {prompt: a, frames: 4, width: 64, height: 32, Negative Prompt: b}
          - {<<: *first, prompt: c}
    """
    found = jobs("a.yaml", text, "--recipe", "base.yaml", "--fps", 3, "--frames", 3)
    expected = {"steps": 1, "guidance": 2, "fps": 3, "frames": 4, "size": [64, 32], "negative": "b"}
    assert column(found, "prompt") == ["a", "c"]
    assert all(expected.items() <= job.items() for job in found)


def test_processors_in_a_cell(jobs):
    text = 'prompt;use\na cat;"reweight:cat=1,5; piecewise:density=0.5"\nb;\nc;none'
    first, second, third = column(jobs("a.csv", text, "--use", "piecewise"), "processors")
    assert (first[0]["weights"], first[1]["density"], len(first)) == ({"cat": 1.5}, 0.5, 2)
    assert column(second, "density") == [0.125]
    assert third == []


def test_a_word_applies_to_each_prompt_that_has_it(jobs):
    uses = ("--use", "reweight:red=2,blue=3", "--use", "deleak:red,blue")
    with pytest.warns(UserWarning, match="goes without") as caught:
        both, one, none = column(jobs("a.txt", "red blue\n(red:2)\ngreen", *uses), "processors")
    assert "'blue' in the 2 of 3 jobs" in str(caught[0].message)
    assert column(both, "name") == ["Reweight", "DeLeak"]
    assert (column(one, "weights"), none) == ([{"red": 2}], [])


def test_sweeps(jobs):
    sweeps = ("--sweep", "seed=1-2,9", "--sweep", "reweight:cat=0.5,2")
    found = jobs("a.csv", "prompt,seed\na cat,\nthe cat,5..6", *sweeps)
    assert [(job["seed"], job["processors"][0]["weights"]["cat"]) for job in found] == [
        (seed, weight) for seed in (1, 2, 9, 5, 6) for weight in (0.5, 2)
    ]
    text = "prompt: a\nsteps: [2, 3]\nsweep: {processors: [none, piecewise]}"
    found = jobs("a.yaml", text)
    assert [(job["steps"], len(job["processors"])) for job in found] == [
        (steps, count) for steps in (2, 3) for count in (0, 1)
    ]
    assert len({job["seed"] for job in found}) == 1


def test_chosen_seeds_and_names_do_not_depend_on_order(jobs):
    found, shuffled = jobs("a.txt", "a\nb\na"), jobs("b.txt", "b\nnew\na\na")
    assert len(set(column(found, "seed"))) == 3
    assert all(job in shuffled for job in found)
    assert len(set(column(jobs("a.txt", "a\na", "--seed", 1), "name"))) == 2


def test_unknown_columns_are_kept_and_typos_hinted_at(jobs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = jobs("a.csv", "prompt,numstep,author,caption\na,4,me,b")
    assert found[0]["metadata"] == {"numstep": "4", "author": "me", "caption": "b"}
    (warning,) = caught
    assert "'numstep', 'author', 'caption'. Did you mean 'steps'" in str(warning.message)


def test_the_printed_jobs_are_a_prompt_file(jobs):
    found = jobs("a.csv", "prompt,size,use,id\nçà et là,64x32,maps:là,7\nb,,,")
    again = jobs("b.jsonl", "\n".join(map(json.dumps, found)))
    assert [{**job, "metadata": 0} for job in again] == [{**job, "metadata": 0} for job in found]


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(28))
ALIASES_IN_A_CELL = f"[&a0 [x]{''.join(f',&a{n + 1} [*a{n},*a{n}]' for n in range(28))}]"
REFUSED = [
    ("a.csv", "prompt,negative,seed\na red circle, on grass", "'on grass' could be the end"),
    ("a.csv", "prompt,negative,seed\na circle, big,5", "'big' could be the end of the prompt"),
    ("a.csv", "prompt, negative, seed\na circle, red", "'red' could be the end"),
    ("a.csv", "prompt,negative,note\na,dark, blurry", "could be the end of the negative"),
    ("a.yaml", "- é\n- a cat in #ff0000, studio light", "line 2: YAML takes '#ff0000, studio"),
    ("a.yaml", "prompt: a\nnegative: #blurry", "YAML takes '#blurry'"),
    ("a.yaml", "- {prompt: a cat, on grass}", "'on grass' has no value"),
    ("a.yaml", "- !wow a cat", "starts with !"),
    ("a.csv", "text,label\na,b\nprompt,seed\nc,5", "line 3: It is a header with other columns"),
    ("a.csv", "prompt,steps\na,2\nSubtotal,2\nb,1", "line 3: 'Subtotal' looks like"),
    ("a.csv", "id,prompt\n1,a\nTotal,1", "line 3: 'Total' looks like"),
    ("a.csv", "prompt\na\nTotal: 1", "line 3: 'Total: 1' looks like"),
    ("a.txt", "a\nTotal: 1 prompts", "line 2: 'Total: 1 prompts' looks like"),
    ("a.txt", "Animals:\na cat", "line 1: 'Animals:' looks like a heading"),
    ("a.txt", "My ideas\n- a cat", "line 2 is an item of a list, and line 1 is not"),
    ("a.csv", "prompt,stpes\na,4", "Did you mean 'steps'"),
    ("a.yaml", "prompt: a\nsweep:\n  seed:\n", "The seed has no values to sweep"),
    ("a.yaml", "prompt: a\nsweep: use=reweight:a=2,3", "as in reweight.red=2,3"),
    ("a.csv", "prompt,negative\na,b\na cat, sitting,blurry", "line 3: It has 3 cells"),
    ("a.csv", "prompt,guidance\na cat,7,5", "line 2: It has 3 cells"),
    ("a.csv", 'prompt,seed\n"two\nlines",1\n"open,2\nb,3', "line 4: A cell's quotes"),
    ("a.csv", "prompt;seed\na;1.000", "line 2: The seed '1.000'"),
    ("a.csv", "prompt;seed\na;1,23457E+11", "line 2: The seed 1,23457E+11 has lost digits"),
    ("a.csv", "prompt,seed\na,x\nb,1\nc,-1", "line 4: The seed '-1'"),
    ("a.csv", "prompt,seed\n,1", "line 2: There is no prompt"),
    ("a.csv", "prompt,width\na,64", "line 2: Give either a size"),
    ("a.csv", "title\nprompt,cfg,guidance\na,1,2", "line 2: 'cfg' and 'guidance'"),
    ("a.csv", "promt,seed\na,1", "line 1 has no column 'prompt'. Is 'promt'"),
    ("a.csv", "a cat,1\na dog,2", "line 1 has no column 'prompt'. Add a header"),
    ("a.csv", "prompt,use\na cat,reweight:dog=2", "line 2: Reweight needs 'dog'"),
    ("a.csv", "prompt,image\na,absent.png", "line 2: There is no picture"),
    ("a.csv", "prompt\n", "no prompts"),
    ("a.txt", "a\nb <lora:c:1>", "line 2: '<lora:c:1>'"),
    ("a.xlsx", b"PK\3\4\0\0\0\0\xff", "save it as CSV"),
    ("a.rtf", "{\\rtf1\\ansi\n\\f0 a cat\\\n}", "rich text (RTF)"),
    ("a.txt", "{\\rtf1\\ansi\n\\f0 a cat\\\n}", "Make Plain Text"),
    ("a.csv", "<!DOCTYPE html>\n<p>prompt,seed", "a web page"),
    ("a.md", "# Ideas\n- a cat", "Markdown"),
    ("a.docx", b"PK\3\4", "word processor"),
    ("a.ods", b"PK\3\4", "Save it as CSV or .xlsx"),
    ("a.tsv", 'prompt\tseed\n"two\nlines"\t1\n"a" b\t2', "line 4: A cell's quotes"),
    ("a.csv", 'prompt,use\nred,"reweight:Red=2,red=3"', "'red' is given twice"),
    ("a.csv", "prompt" + "," * 2000 + "\na", "2,001 columns"),
    ("a.yaml", f"- &a {'a' * 2**21}\n" + "- *a\n" * 5000, "characters are beyond the limit"),
    ("a.yaml", f"- {{? &a {'a' * 2**21} : 1}}\n" + "- {*a : 1}\n" * 5000, "Use fewer aliases"),
    ("a.csv", f'prompt,maps.words\na,"{ALIASES_IN_A_CELL}"', "aliased values"),
    ("a.toml", "a." * 100_000 + "a = 1", "nested beyond the limit"),
    ("a.toml", "x = {" + '"a".' * 100_000 + "a = 1}", "nested beyond the limit"),
    ("a.toml", "a = [" + "1," * 2_000_001, "values are beyond the limit"),
    ("a.json", "[" + "[]," * 5_000_001, "values are beyond the limit"),
    ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": }', "line 3 is not JSON"),
    ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: 'prompt' is given twice"),
    ("a.jsonl", '{"prompt": "a", "seed": true}', "line 1: The seed"),
    ("a.jsonl", '{"prompt": "\\ud800"}', "broken character"),
    ("a.json", '["a", ["b"]]', "entry 2: The prompt should be text"),
    ("a.yaml", "- a\n- prompt: b\n  steps: 0", "line 2: Recipe cannot take 0 for steps"),
    ("a.yaml", "- a\n- portrait: a cat", "line 2: There is no prompt. It has 'portrait'"),
    ("a.yaml", "- a\n- [b] c", "line 2 is not YAML"),
    ("a.yaml", "prompts:\n\t- a", "Replace its tabs"),
    ("a.yaml", "version: 3\nprompt: a", "Upgrade diffattn"),
    ("a.yaml", ALIASES, "aliased values are beyond the limit"),
    ("a.yaml", "[" * 100_000, "nested beyond the limit"),
    ("a.json", "[" * 100_000, "nested beyond the limit"),
    ("a.json", "[" * 40 + "]" * 40, "nested beyond the limit"),
    ("a.toml", "a = " + "[" * 5000, "nested beyond the limit"),
    ("a.txt", "a" * 20_001, "line 1: 20,001 characters in a prompt"),
    ("a.csv", "prompt\n" + "a" * 200_000, "line 2: A cell is far beyond"),
    ("a.csv", "prompt,seed\na,0-99999999999999999999999", "jobs are beyond the limit"),
    ("a.csv", "prompt,seed,steps\na,1-1000,1-600\nb,1-1000,1-600", "line 3: 1,200,000 jobs"),
    ("a.csv", "prompt,steps,fps\na,1-1000,1-600", "600,000 combinations of settings"),
    ("a.csv", "prompt,size\na,100000x100000", "pixels in a picture are beyond"),
    ("a.csv", "prompt,frames\na,5000", "4096"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSED, ids=[each[2] for each in REFUSED])
def test_what_is_wrong_or_ambiguous_is_refused(dry_run, name, content, message):
    status, printed = dry_run(name, content)
    assert status == 1
    assert printed.startswith(f"error: {name}: ")
    assert message in printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--sweep", "guidanse=1,2"], "Did you mean 'guidance'"),
        (["--sweep", "guidance"], "no values"),
        (["--sweep", "piecwise.density=1"], "Did you mean 'piecewise'"),
        (["--sweep", "piecewise.densty=1"], "Did you mean 'density'"),
        (["--use", "maps:dog"], "in none of the prompts"),
        (["--encoding", "klingon"], "unknown encoding"),
    ],
)
def test_mistaken_options(dry_run, options, message):
    status, printed = dry_run("a.txt", "a cat", *options)
    assert status == 1
    assert message in printed


def test_a_file_beyond_the_size_limit_is_refused(diffattn):
    with Path("a.txt").open("wb") as file:
        file.truncate(limits.PROMPT_FILE_BYTES + 1)
    assert "limit of 128 MiB" in diffattn("batch", "a.txt", "--dry-run")[1]


@pytest.mark.parametrize("path", sorted(ROOT.glob("assets/examples/*")), ids=lambda path: path.name)
def test_the_example_files_are_sound(jobs, path):
    assert jobs(path.name, path.read_bytes())


def test_a_dry_run_prints_only_jobs_and_does_without_torch(tmp_path):
    (tmp_path / "a.csv").write_text("A title\nprompt,note\na cat.,1")
    arguments = ["-X", "importtime", "-m", "diffattn.cli", "batch", tmp_path / "a.csv", "--dry-run"]
    run = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)
    assert json.loads(run.stdout)["prompt"] == "a cat."
    assert "warning: line 1 is above the header" in run.stderr
    assert " pydantic\n" in run.stderr
    assert " torch\n" not in run.stderr
