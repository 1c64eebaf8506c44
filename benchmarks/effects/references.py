"""Does a picture follow another: an inserted subject its photograph, and one view the other?"""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from benchmarks.effects import intervals, trials, truth
from benchmarks.effects.trials import Options, Prompt, Run, Trial
from benchmarks.measure import table
from diffattn.extend import Workflow
from diffattn.images.heat import as_image
from diffattn.workflows.insert import Insert
from diffattn.workflows.multiview import Multiview
from training import judge
from training.judge import Found
from training.scenes import Item

INSERTING: dict[str, dict[str, Any]] = {
    "plain": {"strength": 0, "text_strength": 0, "head_strength": 0},
    "published": {},
    "strength=1": {"strength": 1},
}
VIEWING: dict[str, dict[str, Any]] = {
    "plain": {"strength": 0, "merge": 0},
    "attention alone": {"merge": 0},
    "merging alone": {"strength": 0},
    "both": {},
}


def _drawn(model: str, workflow: Workflow, seeds: range, **call: Any) -> Tensor:
    """(pictures, 1, 3, height, width) in [0, 1]."""
    pictures = workflow.run(
        trials.pipeline(model),
        generator=[torch.Generator().manual_seed(seed) for seed in seeds],
        num_inference_steps=trials.STEPS[model],
        **call,
    ).pictures
    return torch.from_numpy(np.array(pictures)).movedim(-1, 1)[:, None] / 255


def inserted(model: str, trial: Trial, **settings: Any) -> Tensor:
    """Into an empty half, so that the two halves make a picture of the size that it was taught."""
    (item,), size = trial.prompt, trials.WORLDS[model].size
    place = (truth.centres(model) - torch.tensor([size / 2, size / 4])).norm(dim=1).argmin()
    whole = truth.picture(model, [(item, int(place))], trial.seeds[0])
    subject, scene = map(as_image, whole[0].movedim(0, -1).chunk(2))
    return _drawn(
        model,
        Insert.from_settings({"subject": subject, **settings}),
        trial.seeds,
        prompt=[f"a {item.shape} and a {item.shape}"] * len(trial.seeds),
        image=scene,
        mask=Image.new("L", scene.size, "white"),
        width=size,
        height=size // 2,
    )


def has_its_colour(prompt: Prompt, found: list[Found]) -> bool:
    return any(each.colour == prompt[0].colour for each in found)


def of_insert(options: Options) -> None:
    for model in {"dit", "flux"} & set(options.models):  # with joint attention on still pictures
        _of_insert(model, options)


def _of_insert(model: str, options: Options) -> None:
    chosen = trials.usual_trials(model, 1, options)
    runs = {
        name: Run(model, chosen, torch.stack([inserted(model, t, **each) for t in chosen]), [])
        for name, each in INSERTING.items()
    }
    before = runs["plain"].score(has_its_colour)
    rows = [
        {
            "run": name,
            "an object": intervals.share(run.score(lambda _, found: bool(found))),
            "of the subject's colour": intervals.share(run.score(has_its_colour)),
            "change": intervals.mean(100 * (run.score(has_its_colour) - before), "+.1f"),
            **intervals.against(run, runs["plain"], "malformed"),
        }
        for name, run in runs.items()
    ]
    table(f"Insert on demo:{model}, with no colour in the prompt; {before.size} pairs", rows)
    trials.contact_sheet(options.out / f"insert-{model}", runs)


def viewed(model: str, trial: Trial, **settings: Any) -> Tensor:
    """A flat scene from the front and from behind. Each seed gives the noise of both views."""
    size = trials.WORLDS[model].size
    y, x = (np.indices((size, size)) + 0.5) / size
    front = np.stack([x, y, np.full_like(x, 0.5)], -1)
    workflow = Multiview.from_settings({"positions": [front, front[:, ::-1]], **settings})
    pairs = [range(2 * seed, 2 * seed + 2) for seed in trial.seeds]
    return torch.stack([_drawn(model, workflow, each, prompt=trial.text) for each in pairs])


def agreement(model: str, prompt: Prompt, views: Tensor) -> float:
    """The share of the objects that both views put in one place, to within an object's radius."""

    def centres(clip: Tensor, item: Item) -> list[np.ndarray]:
        found = judge.find_objects(trials.WORLDS[model], clip)
        return [each.centres[0] for each in found if item.colour in each.colours]

    def agrees(item: Item) -> bool:
        front, back = centres(views[0], item), centres(views[1].flip(-1), item)
        return any(
            np.linalg.norm(a - b) <= truth.world_of(model).radius for a in front for b in back
        )

    return float(np.mean([*map(agrees, prompt)]))


def of_views(options: Options) -> None:
    rows = []
    for model in (each for each in options.models if each != "video"):
        chosen = trials.usual_trials(model, 2, options)
        runs: dict[str, Run] = {}
        sheet = {}
        for name, settings in VIEWING.items():
            views = torch.stack([viewed(model, trial, **settings) for trial in chosen])
            front, back = views.unbind(2)
            runs[name] = Run(model, chosen, views.flatten(1, 2), [])
            sheet[name] = Run(model, chosen, torch.cat([front, back.flip(-1)], -1), [])
            by_prompt = zip(chosen, views, strict=True)
            agreed = np.array(
                [[agreement(model, t.prompt, v) for v in row] for t, row in by_prompt]
            )
            rows.append(
                {
                    "model": f"demo:{model}",
                    "run": name,
                    "objects in one place, %": intervals.mean(100 * agreed),
                    "PSNR between views": intervals.mean(intervals.psnr(front, back.flip(-1))),
                    **intervals.against(runs[name], runs["plain"], "correct"),
                }
            )
        trials.contact_sheet(options.out / f"views-{model}", sheet)
    if rows:
        table("Multiview: two objects, from the front and from behind", rows)


SECTIONS = {"insert": of_insert, "views": of_views}
