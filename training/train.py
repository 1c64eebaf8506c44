"""Train a bundled model: `python -m training.train NAME FOLDER`."""

import copy
import json
import random
import statistics
from collections import deque
from pathlib import Path
from typing import Literal

import torch
import typer
from torch import Tensor
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from tqdm import trange

from diffattn.call_defaults import CALL_DEFAULTS
from training import dit, flux, parts, unet, video, video_large
from training.muon import Muon

COURSES = {
    "dit": dit.COURSE,
    "flux": flux.COURSE,
    "unet": unet.COURSE,
    "video": video.COURSE,
    "video-large": video_large.COURSE,
}
SAVE_EVERY = 250


def optimisers(model: torch.nn.Module) -> list[torch.optim.Optimizer]:
    """Return Muon for the blocks' matrices and convolutions, and AdamW for all other weights."""
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in model.named_parameters():
        is_matrix = parameter.ndim > 1 and "block" in name and "norm" not in name
        (matrices if is_matrix else others).append(parameter)
    return [
        Muon(matrices, lr=0.012),
        torch.optim.AdamW(others, 2e-3, (0.9, 0.98), weight_decay=0, fused=True),
    ]


def train(
    name: Literal["dit", "flux", "unet", "video", "video-large"],
    folder: Path,
    steps: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    compile: bool = True,
    start: int = 0,
) -> None:
    """Train a bundled model and save it to FOLDER as a diffusers pipeline.

    With --start, go on from the weights that were saved there after that many steps.
    """
    course = COURSES[name]
    total = steps or course.steps
    torch.manual_seed(seed)
    rng = random.Random(seed)
    pipe = course.untrained_pipeline()
    part = "unet" if name == "unet" else "transformer"
    model = getattr(pipe, part)
    if start:
        model.load_state_dict(type(model).from_pretrained(folder / part).state_dict())
        torch.manual_seed(seed + start)
        rng.seed(seed + start)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    compiled = torch.compile(course.predict, dynamic=False) if compile else course.predict
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(
            each, lambda i: min((i + 1) / 50, 1, 2 * (1 - (start + i) / total))
        )
        for each in optimisers(model)
    ]
    losses: deque[float] = deque(maxlen=SAVE_EVERY)
    for step in (progress := trange(start, total, mininterval=30)):
        stage = course.curriculum(step / total)
        with torch.no_grad():
            batch = course.draw_batch(pipe, rng, batch_size or course.batch_size, **stage)
        # Padded batches are too rare to compile for.
        is_padded = batch.inputs["encoder_hidden_states"].shape[1] > parts.TEXT_LENGTH
        prediction = (course.predict if is_padded else compiled)(model, **batch.inputs)
        loss = course.loss(prediction, batch.target)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for schedule in schedules:
            schedule.optimizer.step()
            schedule.step()
        model.zero_grad()
        average.update_parameters(model)
        losses.append(loss.item())
        progress.set_postfix(loss=statistics.fmean(losses), refresh=False)
        if (step + 1) % SAVE_EVERY == 0 or step + 1 == total:
            # Half the bytes in the wheel. safetensors stores only the usual memory format.
            stored = copy.deepcopy(average.module).half()
            for weight in stored.parameters():
                weight.data = weight.data.contiguous()
            snapshot = copy.copy(pipe)
            setattr(snapshot, part, stored)
            snapshot.save_pretrained(folder)
            defaults = json.dumps(course.call_defaults, indent=2)
            (folder / CALL_DEFAULTS).write_text(defaults + "\n")


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    typer.run(train)
