"""What the browser asks of the server, asked without one."""

import itertools
import re
import shutil
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from diffattn import (
    Cast,
    DeLeak,
    DiffAttnError,
    Maps,
    Piecewise,
    Regions,
    Reweight,
    SocialDirector,
    Story,
    Views,
)
from diffattn.jobs import preparing
from diffattn.loading import pipelines
from diffattn.loading.sources import DEMOS
from diffattn.recipe import large_pictures, registry
from diffattn.recipe.model import Recipe
from diffattn.workflows import sizes
from tests import replicas
from tests.reference import opened, stored_methods
from tests.replicas import hub_fixture  # noqa: F401
from tests.ui.test_runner import BOX, DOT, QUICK, _Later

pytest.importorskip("gradio", reason="the page needs the ui extra")

from diffattn.ui import file_cache, job_queue, tokens
from diffattn.ui.capture_warnings import capture_warnings
from diffattn.ui.composing.composition import Composition, ParsedForm
from diffattn.ui.composing.form import Form
from diffattn.ui.composing.wording import reword
from diffattn.ui.examples import EXAMPLES
from diffattn.ui.handlers import Handlers
from diffattn.ui.model_shape import shape_of
from diffattn.ui.page import describe_card
from diffattn.ui.runner import Runner


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    (folder := tmp_path / "cache").mkdir()
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(folder))
    return folder


class Client:
    """Holds a composition, as a browser does."""

    def __init__(self, runner):
        self.runner, self.form = runner, Form(runner)
        self.handlers, self._ids = Handlers(runner), map(str, itertools.count())
        self.kinds = {name: describe_card(cls) for name, cls in registry.all_classes().items()}

    def compose(self, recipe=QUICK, cards=None, **fields):
        composition = Composition.of(recipe, self.form).model_dump()
        composition["fields"] |= fields
        for kind, values in (cards or {}).items():
            usual = {each["name"]: each["default"] for each in self.kinds[kind]["controls"]}
            composition["cards"].append({"id": kind, "kind": kind, "values": usual | values})
        return composition

    def read(self, composition):
        return ParsedForm(Composition(**composition), self.runner)

    def ask(self, ask, **request):
        return self.handlers.answer({"ask": ask, **request})

    def generate(self, composition):
        answer = self.ask("generate", job_id=(job_id := next(self._ids)), composition=composition)
        while "progress" in answer:
            time.sleep(0.01)
            answer = self.ask("poll", job_id=job_id)
        return answer


@pytest.fixture(scope="module")
def client():
    return Client(Runner(device="cpu"))


def test_every_setting_of_a_recipe_has_a_control(client):
    # A mask is shown as the part that is meant, and `tuned` is a record.
    apart = {"version", "tuned", "processors", "workflow", "mask_part"}
    assert Recipe.model_fields.keys() - client.form.controls.keys() == apart


@pytest.mark.parametrize(
    "method",
    [
        *map(opened, stored_methods()),
        Story(["at sea, by night", "[1]"]),
        SocialDirector({"man": {0: BOX, 1: DOT}}, [{"actor": "man", "action": "waves, smiles"}]),
        Regions({"a, b": [BOX, DOT], 3: BOX}),
        registry.parse_use("regionalprompts:a (red:2) cat <lora:a:0.5>=[0,0,1,1]"),
        Views([DOT, DOT]),
        Reweight({"a, b": 2, "x=y": 0.5, "[": 1}, layers=[3]),
        DeLeak(["1990", "[a]"], heads=[1], smoothing=0),
        Maps([5, (6, 7)], layers=["single*"]),
        Piecewise(block_size=8, backend="torch"),
        _Later(boxes={"red circle": (0, 0, 0.5, 1)}, mode="soft"),
    ],
)
def test_controls_show_and_return_every_setting(client, method, monkeypatch):
    monkeypatch.setattr(registry, "all_classes", lambda: {type(method).__name__: type(method)})
    monkeypatch.setattr(client.runner, "not_offered", lambda _: ())
    method = method.from_settings({k: x for k, x in method if not isinstance(x, Path)})
    recipe = QUICK.changed(**{"workflow" if hasattr(method, "baseline") else "processors": method})
    assert client.read(client.compose(recipe)).methods["card0"].model_dump() == method.model_dump()


@pytest.mark.parametrize(("name", "cls"), registry.all_classes().items())
def test_every_method_has_a_card_which_starts_with_its_defaults(client, name, cls):
    parsed = client.read(client.compose(cards={name: {}}))
    assert len(client.kinds[name]["controls"]) == len(cls.model_fields)
    if main := registry.main_setting(cls)[0]:
        assert (f"{name}.{main}", "Fill") in [(x.at, x.text[:4]) for x in parsed.problems]
    else:
        assert parsed.methods[name].model_dump() == cls().model_dump()


def test_an_emptied_field_means_what_its_placeholder_says(client):
    cards = {"Piecewise": {"density": ""}, "DeLeak": {"subjects": "red, blue", "smoothing": ""}}
    methods = client.read(client.compose(cards=cards)).methods
    assert client.kinds["Piecewise"]["controls"][0]["placeholder"] == str(
        methods["Piecewise"].density
    )
    assert methods["DeLeak"].smoothing is None


@pytest.mark.parametrize(
    ("given", "at", "text"),
    [
        ({"seed": "x"}, "seed", "“Seed” cannot take 'x'"),
        ({"size": "big"}, "size", "WIDTHxHEIGHT"),
        ({"size": "50x50"}, "size", "This model refused"),
        ({"scheduler": "Euler a"}, "scheduler", "does not fit"),
        ({"cards": {"SLA": {}}}, "SLA.checkpoint", "untrained"),
        ({"fps": "8"}, "fps", "“Frame rate”"),
        ({"true_cfg": "2"}, "true_cfg", "This model takes no “True CFG”"),
        ({"strength": "0.5"}, "strength", "“Share to redraw” is for"),
        ({"args": "nothing=1"}, "args", "an argument 'nothing'"),
        ({"negative": "blue", "guidance": "1"}, "negative", "no effect"),
        ({"control_scale": "2"}, "control_scale", "no “Control picture”"),
        ({"prompt": "a [red|blue] circle"}, "prompt", "an Emphasis card"),
        ({"cards": {"Reweight": {"weights": "cow=2"}}}, "Reweight.weights", "'cow'"),
        ({"cards": {"Piecewise": {"during": "1, 0"}}}, "Piecewise.during", "the start"),
        ({"cards": {"Piecewise": {"layers": "nowhere"}}}, "Piecewise.layers", "'nowhere'"),
        ({"cards": {"Regions": {"regions": '{"red": null}'}}}, "Regions.regions", "no place yet"),
        ({"cards": {"Regions": {"regions": '{"": [0, 0, 1, 1]}'}}}, "Regions.regions", "no phrase"),
    ],
)
def test_a_problem_is_addressed_to_its_control_and_has_no_python_names(client, given, at, text):
    (problem,) = client.generate(client.compose(**given))["problems"]
    assert (problem["at"], text in problem["text"]) == (at, True), problem
    assert not re.search(
        r"`|Pipeline|Recipe|[a-z]_[a-z]", re.sub("'.*?'|`diffattn .*?`", "", problem["text"])
    )


@pytest.mark.parametrize(
    ("field", "at"),
    [
        ("steps", "steps"),
        ("DeLeak", "DeLeak"),
        ("DeLeak.strength", "DeLeak.strength"),
        ("DeLeak.nothing", "DeLeak"),
        ("NAG.scale", ""),
        ("Emphasis", "prompt"),
        ("mask_part", ""),
        (None, ""),
    ],
)
def test_an_error_is_placed_by_its_field_and_not_by_its_wording(client, field, at):
    parsed = client.read(client.compose(cards={"DeLeak": {"subjects": "red, blue"}}))
    assert parsed.locate(DiffAttnError("`size` is wrong.", field)).at == at


def test_what_a_message_quotes_is_not_reworded():
    text = "'min_tokens' and a/min_tokens.png, `diffattn x --min-tokens`, but min_tokens"
    assert reword(text, {"min_tokens": "least"}) == f"{text[:-10]}“least”"
    assert reword("turn `strict` off (--no-strict).", {"strict": "Refuse"}) == "turn “Refuse” off."


def test_a_visitor_can_point_at_no_file_outside_the_cache(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "load_for", lambda *_: pytest.fail("it was loaded"))
    client = Client(Runner())
    DOT.save(private := tmp_path / "private.png")
    for path in map(str, (private, cache / ".." / private.name)):
        upload = [{"name": "a.png", "path": path}]
        for answer in (
            client.ask("upload", path=path, kind="pictures"),
            client.ask("open", paths=[path], composition=client.compose()),
            client.generate(client.compose(image=upload)),
            client.generate(client.compose(cards={"SLA": {"checkpoint": upload}})),
        ):
            assert "does not have 'private.png'" in answer["problems"][0]["text"]
    for cards in (
        {"Regions": {"regions": f'{{"red": "{private}"}}'}},
        {"RegionalPrompts": {"regions": f'{{"a red circle": "{private}"}}'}},
        {"PAIntA": {"mask": f'"{private}"'}},
    ):
        assert (
            "reads no files" in client.generate(client.compose(cards=cards))["problems"][0]["text"]
        )
    assert "tokens" not in client.ask("_work")
    assert not client.ask("tokens", composition=client.compose(model=str(tmp_path)))["tokens"]


def test_a_file_that_a_recipe_names_is_asked_for_and_not_dropped(client):
    (problem,) = client.read(client.compose(QUICK.changed(image="a/photo.png"))).problems
    assert (problem.at, "'photo.png'" in problem.text) == ("image", True)


def test_a_mask_that_an_opened_recipe_only_names_is_asked_for(client):
    QUICK.changed(mask="a/part.png").save(path := file_cache.new_path("a.yaml"))
    answer = client.ask("open", paths=[str(path)], composition=client.compose())
    (note,) = answer["notes"]
    assert (note["at"], note["text"]) == ("mask", "It only names its “Mask”. Upload 'part.png'.")


def test_an_output_opens_with_the_files_that_it_names_and_no_others(client, tmp_path):
    names = ("föto.png", "part.png", "out.png", "stray.png")
    photo, mask, output, stray = map(file_cache.new_path, names)
    noise = np.random.default_rng(0).integers(0, 256, (48, 48, 3), np.uint8)
    for path, pixels in ((photo, noise), (stray, noise), (mask, np.tri(48, k=-24, dtype=bool))):
        Image.fromarray(pixels).save(path)
    recipe = QUICK.changed(steps=1, workflow="inpaint", image=str(photo), mask=str(mask))
    (made := recipe.run(pipe=client.runner.pipeline(recipe))).save(output)
    paths = [*map(str, (photo, output, mask))]
    answer = client.ask("open", paths=paths, composition=client.compose())
    assert (answer["left"], answer["notes"]) == ([], [])
    again = client.generate(answer["composition"])["result"]["files"][0]
    assert np.array_equal(Image.open(again), made.frames[0])
    refused = client.ask("open", paths=[*paths, str(stray)], composition=client.compose())
    assert "the files that it names" in refused["problems"][0]["text"]


def test_portraits_keep_their_transparency_and_no_two_pictures_share_a_name(client, tmp_path):
    recipe = QUICK.changed(steps=2, workflow=Cast(["red circle"]))
    result = client.generate(client.compose(recipe))["result"]
    job_id, job = [*client.handlers.queue.jobs.items()][-1]
    maps = [
        x for word in ("red", "blue") for x in client.ask("maps", job_id=job_id, word=word)["sides"]
    ]
    views = [*result["sides"], *maps, portrait := result["extras"]["red circle"]]
    assert len({Path(view["path"]).name for view in views}) == 7
    job.comparison.processed.result.save(tmp_path / "a.jpg")
    for path in (portrait["path"], tmp_path / "a.red-circle.png"):
        assert Image.open(path).getchannel("A").getextrema() == (0, 255)


@pytest.mark.parametrize(
    ("prompt", "absent"),
    [
        ("a blue square", True),
        ("a bored circle", True),
        ("a (RED:2) circle", False),
        ("a [blue:red:0.5] circle", False),
    ],
)
def test_a_word_that_the_prompt_lacks_shows_before_a_run(client, prompt, absent):
    cards = {"Reweight": {"weights": "red circle=2"}, "Emphasis": {"grammar": "a1111"}}
    answer = client.ask("check", composition=client.compose(cards=cards, prompt=prompt))
    assert [each["at"] for each in answer["problems"]] == ["Reweight.weights"] * absent


def test_a_recipe_that_is_too_large_is_offered_and_opened_with_its_picture(client, monkeypatch):
    monkeypatch.setattr(large_pictures, "RECIPE_BYTES", 10_000)
    noise = np.random.default_rng(0).random((200, 200, 3))
    composition = client.compose(recipe := QUICK.changed(processors=[Views([noise, DOT])]))
    with pytest.warns(UserWarning, match="too large"):
        exports = client.ask("export", composition=composition)["exports"]
    (path := file_cache.new_path("a.yaml")).write_text(exports["recipe"])
    paths = [str(path), exports["files"][-1]]
    answer = client.ask("open", paths=paths, composition=client.compose())
    assert client.read(answer["composition"]).request().recipe == recipe


@pytest.mark.parametrize(("prompt", "is_idle"), [("a (red) circle", False), ("a circle", True)])
def test_weighting_the_embeddings_is_not_called_doing_nothing(client, prompt, is_idle):
    cards = {"Emphasis": {"grammar": "a1111", "weighting": "a1111"}}
    answer = client.generate(client.compose(cards=cards, prompt=prompt, steps="1"))
    assert ("did nothing" in answer["result"]["summary"]) == bool(answer["notes"]) == is_idle


def test_visitors_see_and_name_the_files_on_offer_without_their_folders(tmp_path):
    (folder := tmp_path / "alice").mkdir()
    (lora := folder / "ink.safetensors").write_text("damaged")
    model = shutil.copytree(DEMOS / "dit", folder / "tiny")
    client = Client(runner := Runner([str(model)], [str(lora)], device="cpu"))
    assert runner.with_paths(Recipe(loras="ink.safetensors:0.5")).loras[0].name == str(lora)
    plain = client.compose(model="tiny", steps="1")
    failed = client.generate(client.compose(model="tiny", loras="ink.safetensors"))
    made, tokens = client.generate(plain), client.ask("tokens", composition=plain)
    assert "ink.safetensors" in failed["problems"][0]["text"]
    assert tokens["tokens"]["prompt"]
    assert "alice" not in str([failed, made, tokens, client.form.describe()])
    assert not any(b"alice" in Path(file).read_bytes() for file in made["result"]["files"])


@pytest.mark.parametrize(
    "settings", [{"model": "demo:dit", "size": "64x32"}, {"model": "demo:video"}], ids=str
)
def test_a_sparse_card_counts_the_tokens_that_the_run_does(client, settings):
    composition = client.compose(QUICK.changed(steps=1, **settings), {"Piecewise": {}}, maps=False)
    (note,) = client.ask("tokens", composition=composition)["notes"]
    count = re.search(r"more than (\d+) tokens", note["text"])[1]
    assert f"of {count} tokens" in client.generate(composition)["notes"][0]["text"]


def test_the_video_example_is_large_enough_for_sparse_attention(client):
    answer = client.ask("tokens", composition=client.compose(EXAMPLES["Faster video"]))
    assert (answer["shape"]["size"], answer["shape"]["frames"]) == ([128, 128], 8)
    assert not answer["notes"]


@pytest.mark.parametrize("model", [replicas.SDXL, replicas.FLUX, replicas.QWEN, replicas.Z_IMAGE])
def test_a_models_size_is_read_without_its_weights(hub, model):
    shape, pipe = shape_of(Recipe(model=model)), pipelines.load(model, "cpu")
    assert (shape.size, shape.token[1]) == (sizes.trained_size(pipe), sizes.token_side(pipe))


def test_tokens_are_the_tokenizers_own_and_need_no_weights(client, monkeypatch):
    recipe = QUICK.changed(model="demo:flux", prompt="a (red:1.5) circle, " * 30)
    tokenizer = client.runner.pipeline(recipe).tokenizer_2
    monkeypatch.setattr(pipelines, "build", lambda *_: pytest.fail("it was loaded"))
    (t5,) = tokens.describe(recipe, recipe.prompt)
    kept, cut = (sum(len(word["tokens"]) for word in x) for x in (*t5["chunks"], t5["cut"]))
    assert (kept, kept + cut) == (15, len(tokenizer.tokenize("a red circle, " * 30)))
    (clip,) = tokens.describe(QUICK, recipe.prompt)
    assert (len(clip["chunks"]) > 1, clip["cut"]) == (True, [])
    assert [word["weight"] for word in clip["chunks"][1][:3]] == [1, 1.5, 1]


@pytest.mark.parametrize(("model", "encoder"), [(replicas.SDXL, "CLIP"), (replicas.WAN_5B, "T5")])
def test_tokens_of_a_published_checkpoint(hub, model, encoder):
    (view,) = tokens.describe(Recipe(model=model), "a (cow:2)")
    assert (view["encoder"], [word["weight"] for word in view["chunks"][0]]) == (encoder, [1, 2])


def test_each_visitor_gets_their_own_warnings_every_time():
    captured, both = {}, threading.Barrier(2)

    def visit(name):
        with capture_warnings() as captured[name]:
            both.wait()
            for text in ("shared", name, name):
                warnings.warn(text, stacklevel=1)
            both.wait()

    threads = [threading.Thread(target=visit, args=(name,)) for name in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert captured == {"a": ["shared", "a"], "b": ["shared", "b"]}


def test_a_job_runs_once_the_queue_is_bounded_and_a_deserted_run_stops(monkeypatch):
    monkeypatch.setattr(job_queue, "MOST_WAITING", 1)
    queue, gate, done = job_queue.JobQueue(), threading.Event(), []

    def work(job):
        gate.wait()
        job.report(0, "")
        done.append(job)
        return {"result": 1}

    for job_id in "aab":
        queue.submit(job_id, work)
    with pytest.raises(DiffAttnError, match="waiting already"):
        queue.submit("c", work)
    assert queue.poll("b")["progress"] == "In the queue, behind 1"
    (last := queue.jobs.get("b")).polled_at -= job_queue.TIMEOUT + 1
    gate.set()
    while not last.outcome:
        time.sleep(0.01)
    assert (done, last.outcome) == ([queue.jobs.get("a")], {"is_abandoned": True})
