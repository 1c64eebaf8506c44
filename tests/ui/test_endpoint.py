"""The endpoint `/generate` through gradio_client, on the page as the guide mounts it."""

import json
import re
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from diffattn.recipe.model import Recipe
from tests import ROOT

pytest.importorskip("gradio", reason="the page needs the ui extra")

import httpx
from fastapi import FastAPI
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError

from diffattn.ui import job_queue, page
from diffattn.ui.runner import Runner
from tests.ui.hosting import hosting

GUIDE = (ROOT / "docs/guide/page.md").read_text("utf-8")
CALLING, MOUNTING, SPACE = re.findall("```py\n(.*?)```", GUIDE, re.DOTALL)
QUICK = {"prompt": "a red circle", "seed": 1, "steps": 2}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Yield the address of the guide's app, and the queue behind its page."""
    queue, names = job_queue.JobQueue(), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_TEMP_DIR", str(tmp_path_factory.mktemp("gradio")))
        with mock.patch("diffattn.ui.handlers.JobQueue", return_value=queue):
            exec(re.sub('black-forest-labs/[^"]*', "demo:unet", MOUNTING), names)
        with hosting(names["app"]) as address:
            yield f"{address}/diffattn/", queue


@pytest.fixture(scope="module")
def client(site, tmp_path_factory):
    folder = tmp_path_factory.mktemp("downloads")
    client = Client(site[0], verbose=False, analytics_enabled=False, download_files=folder)
    yield client
    client.close()


def generate(client, **settings):
    return client.predict(QUICK | settings, api_name="/generate")


def test_a_recipe_gives_the_picture_that_python_does_on_the_pages_own_model(client):
    (picture, *others), report = generate(client, processors=["reweight:red=3", "maps:red"])
    recipe = Recipe.read(picture)
    assert (recipe.model, recipe.seed, Path(picture).name) == ("demo:unet", 1, "a-red-circle-1.png")
    assert np.array_equal(Image.open(picture), recipe.run("cpu").frames[0])
    assert "a-red-circle-1.red.png" in [Path(each).name for each in others]
    assert "Reweight" in report


def test_uploads_are_read_as_files_are_and_the_servers_folders_stay_hidden(client, tmp_path):
    photo = np.random.default_rng(0).integers(0, 256, (48, 48, 3), np.uint8)
    Image.fromarray(photo).save(tmp_path / "photo.png")
    (mask := Image.new("L", (96, 96), "white")).paste("black", (0, 0, 32, 32))
    mask.save(tmp_path / "mask.png")
    given = {
        "image": handle_file(tmp_path / "photo.png"),
        "mask": handle_file(tmp_path / "mask.png"),
    }
    with pytest.raises(AppError, match=r"The mask mask\.png .*`mask_part`"):
        generate(client, workflow="inpaint", **given)
    (picture, *_), report = generate(client, workflow="inpaint", mask_part="black", **given)
    changed = (np.asarray(Image.open(picture)) != photo).any(-1)
    assert (changed[:16, :16].mean() > 0.9, changed[24:].any()) == (True, False)
    assert "warning: The mask mask.png is scaled" in report
    assert b"gradio" not in Path(picture).read_bytes()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "someone/else"}, "does not offer the model"),
        ({"loras": ["style.safetensors"]}, "does not offer the LoRA"),
        ({"parts": {"vae": "someone/else"}}, "does not offer the part"),
        ({"image": "PRIVATE"}, "reads no files"),
        ({"version": 1, "image": "PRIVATE", "size": "8x48"}, "reads no files"),
        ({"processors": ["regions:red=PRIVATE"]}, "reads no files"),
        ({"processors": ["sla:checkpoint=PRIVATE"]}, "reads no files"),
        ({"args": {"prompt_2": "PRIVATE"}}, "reads no files"),
        ({"size": "99999x99999"}, "pixels"),
        ({"stpes": 2}, "steps"),
        ({"processors": ["reweight:cow=2"]}, "'cow' is not in the prompt"),
    ],
    ids=str,
)
def test_a_program_is_refused_what_a_visitor_is(client, tmp_path, settings, message):
    Image.new("RGB", (48, 48), "white").save(private := tmp_path / "private.png")
    settings = json.loads(json.dumps(settings).replace("PRIVATE", private.as_posix()))
    with pytest.raises(AppError, match=message):
        generate(client, **settings)


def test_a_file_must_be_uploaded_and_is_neither_downloaded_nor_taken_from_the_disk(
    client, site, tmp_path
):
    with pytest.raises(AppError, match="Upload it"):
        generate(client, image=handle_file(f"{site[0]}theme.css"))
    Image.new("RGB", (48, 48)).save(private := tmp_path / "private.png")
    # Over plain HTTP, since the client would upload it.
    call = f"{site[0]}gradio_api/call/generate"
    event = httpx.post(call, json={"data": [QUICK | {"image": handle_file(private)}]}).json()
    assert "event: error" in httpx.get(f"{call}/{event['event_id']}", timeout=120).text


def test_a_program_waits_in_the_visitors_queue_and_is_bounded_by_it(client, site, monkeypatch):
    monkeypatch.setattr(job_queue, "MOST_WAITING", 1)
    queue, gate = site[1], threading.Event()
    queue.submit("a visitor's", lambda _: {"result": gate.wait()})
    try:
        waiting = client.submit(QUICK, api_name="/generate")
        assert next(waiting) == ([], "In the queue, behind 1")
        with pytest.raises(AppError, match="waiting already"):
            generate(client)
    finally:
        gate.set()
    assert waiting.result()[0]
    assert [*queue.jobs] == ["a visitor's"]


def test_the_password_guards_the_endpoint_too(site):
    with hosting(page.mount(FastAPI(), "/", Runner(device="cpu"), password="open")) as address:
        for route in ("call/generate", "queue/join"):
            asked = {"data": [QUICK], "fn_index": 0, "session_hash": "a"}
            assert httpx.post(f"{address}/gradio_api/{route}", json=asked).status_code == 401
        client = Client(address, auth=("me", "open"), verbose=False, analytics_enabled=False)
        assert generate(client)[0]
        client.close()


def test_the_guides_call_and_its_space_run(site, monkeypatch):
    exec(CALLING.replace("http://127.0.0.1:7860", site[0]), names := {})
    names["client"].close()
    assert Recipe.read(names["files"][0]).processors

    served = []
    monkeypatch.setattr("uvicorn.run", lambda app, **_: served.append(app))
    exec(re.sub('black-forest-labs/[^"]*', "demo:dit", SPACE), {})
    with hosting(*served) as address:
        assert "diffattnPage" in httpx.get(address, timeout=120).text
