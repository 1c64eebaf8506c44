"""The endpoint `/generate`, which runs a program's recipe with a visitor's checks and queue."""

import asyncio
import functools
import re
import secrets
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import gradio as gr
from gradio_client import utils  # type: ignore[import-untyped]

from diffattn.errors import DiffAttnError, SettingError
from diffattn.images.pictures import only_inline
from diffattn.recipe import stored
from diffattn.recipe.model import Recipe
from diffattn.ui import file_cache, results
from diffattn.ui.capture_warnings import capture_warnings
from diffattn.ui.job_queue import Answer, Job, JobQueue
from diffattn.ui.runner import Request, Runner

PAUSE = 0.2  # seconds between reports of progress


def add_endpoint(blocks: gr.Blocks, runner: Runner, queue: JobQueue) -> None:
    """Add `/generate` to the Gradio app that is being built."""

    def shown(text: str) -> str:
        cached = re.escape(str(file_cache.folder())) + r"[/\\]\w+[/\\]"
        return runner.without_folders(re.sub(cached, "", text))

    # Gradio takes the outputs from the annotation, which must therefore be that of one item.
    async def generate(recipe: dict[str, Any]) -> tuple[list[gr.FileData], str]:  # type: ignore[misc]
        """Run a recipe, and return the output's files and its report."""
        try:
            async for answer in _follow(recipe, runner, queue):
                files = [gr.FileData(path=x).model_dump() for x in answer.get("files", ())]
                yield files, shown(answer.get("report") or answer["progress"])
        except DiffAttnError as error:
            raise gr.Error(shown(str(error)), print_exception=False) from None

    # Our own queue runs one job at a time, and a call only waits for it.
    event = gr.api(generate, api_name="generate", concurrency_limit=None)
    (given,) = blocks.fns[event["id"]].inputs
    given.async_move_resource_to_block_cache = _only_uploads  # type: ignore[method-assign, assignment]


async def _only_uploads(path: str) -> str:
    """Replace Gradio's fetching of a named file, which would download a URL of any size."""
    try:
        return str(file_cache.find(path))
    except SettingError as error:
        raise gr.Error(str(error), print_exception=False) from None


async def _follow(settings: Any, runner: Runner, queue: JobQueue) -> AsyncIterator[Answer]:
    """Queue a recipe, and yield its progress and then its outcome. Closing this stops the job."""
    request, job_id = await asyncio.to_thread(_request, settings, runner), secrets.token_hex()
    queue.submit(job_id, functools.partial(_work, request, runner))
    try:
        while "progress" in (answer := queue.poll(job_id)):
            yield answer
            await asyncio.sleep(PAUSE)
    finally:
        queue.drop(job_id)
    if "files" not in answer:
        raise SettingError(answer.get("error") or "The run was dropped. Send it again.")
    yield answer


def _request(settings: Any, runner: Runner) -> Request:
    """Validate a recipe whose files are uploads, and refuse what a visitor could not ask for."""
    if not isinstance(settings, dict):
        raise SettingError('Send the recipe as a dictionary, such as {"prompt": "a red circle"}.')
    uploads: set[Path] = set()

    def path_of(upload: dict[str, Any]) -> str:
        uploads.add(path := file_cache.find(upload["path"]))
        return str(path)

    settings = utils.traverse(settings, path_of, utils.is_file_obj_with_meta)
    settings.pop(stored.OUTPUT, None)  # as in a recipe that was read from an output
    usual = {"dtype"} if "model" in settings else {"dtype", "model", "base"}
    with only_inline(uploads):
        recipe = Recipe.from_settings(runner.default.model_dump(include=usual) | settings)
    request = Request(recipe, frozenset(uploads), wants_maps=False, wants_plain=False)
    runner.check_access(request)
    return request


def _work(request: Request, runner: Runner, job: Job) -> Answer:
    with capture_warnings() as warnings:
        result = runner.compare(request, job.report).processed.result
        files = results.save(result)
    lines = [str(result.report), *(f"warning: {each}" for each in warnings)]
    return {"files": files, "report": "\n".join(lines)}
