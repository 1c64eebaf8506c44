"""Pipelines that denoise a picture in tiles, or a clip in segments."""

import diffusers as d
import pytest
import torch

import diffattn
from diffattn import DiffAttnError, Maps, Piecewise, Regions, Rettention, Reweight
from tests import tiny
from tests.checks import distance
from tests.tiny.newer import NEWER


def panorama():
    pipe = d.StableDiffusionPanoramaPipeline(**tiny.CASES["sd"].pipe().components)
    pipe.set_progress_bar_config(disable=True)
    pipe.get_views = lambda *_, **__: [(0, 8, n, n + 8) for n in (0, 4, 8)]
    return pipe, lambda: tiny.CASES["sd"].run(pipe, width=32)


def segments():
    job = NEWER["wan animate"]
    pipe, clips = job.pipe(), {x: job.arguments[x] * 2 for x in ("pose_video", "face_video")}
    return pipe, lambda: job.run(pipe, tiny.PROMPT, output_type="pt", **clips)


@pytest.mark.parametrize("tiled", [panorama, segments])
def test_what_needs_the_whole_picture_is_refused_and_words_work(tiled):
    pipe, run = tiled()
    for processor in (Maps("cow"), Regions({"cow": (0, 0, 0.5, 1)})):
        with diffattn.attach(pipe, processor), pytest.raises(DiffAttnError, match="one tile or"):
            run()
    plain = run()
    with diffattn.attach(pipe, Reweight({"cow": 1})):
        assert torch.equal(run(), plain)
    with diffattn.attach(pipe, Reweight({"cow": 8})):
        assert distance(run(), plain) > 1e-4


def test_each_tile_has_a_cache_of_its_own():
    pipe, run = panorama()
    with diffattn.attach(pipe, Rettention(min_tokens=0, warmup_steps=0)) as attachment:
        run()
    # A dense step counts as over 1, so the caches were used.
    assert attachment.report().entries[0].density < 1

    left_halves = []
    for starts in ([0], [0, 8]):  # these tiles do not overlap, so neither may affect the other
        pipe.get_views = lambda *_, starts=starts, **__: [(0, 8, n, n + 8) for n in starts]
        with diffattn.attach(pipe, Rettention(min_tokens=0, warmup_steps=0)):
            left_halves.append(run()[..., :8])
    torch.testing.assert_close(*left_halves)


def test_each_segment_has_blocks_of_its_own():
    pipe, run = segments()
    kept, sparse = [], Piecewise(0.25, min_tokens=0)
    with diffattn.attach(pipe, sparse) as attachment:
        hook = lambda *_: kept.extend(attachment._latest.states.values())  # noqa: E731
        with pipe.transformer.register_forward_hook(hook):
            run()
    assert kept[0] is kept[1] is not kept[-1]
