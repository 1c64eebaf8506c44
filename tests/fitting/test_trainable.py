"""Training a model under sparse attention, and a method's own weights with it."""

import pytest
import torch

from diffattn import SLA, DiffAttnError, Piecewise, ReHyAt, Reweight, Trainable, attach
from diffattn.extend.settings import changed
from tests import conformance, tiny
from tests.checks import distance
from tests.conformance import FORCED


@pytest.fixture
def model():
    return tiny.denoiser(tiny.CASES["cogvideox"].pipe()).requires_grad_()


def predict(model, dtype=None, width=10):
    generator, dtype = torch.Generator().manual_seed(1), dtype or model.dtype
    latents, text = (
        torch.randn(shape, generator=generator).to(dtype)
        for shape in [(1, 3, 4, 6, width), (1, 12, 16)]
    )
    return model(latents, text, torch.tensor([9])).sample


def trainable(model, method):
    return Trainable(method, model, lambda: predict(model))


@pytest.mark.parametrize("method", [SLA(**FORCED), ReHyAt(chunk=1, overlap=0, **FORCED)])
def test_a_method_learns_with_the_model_and_its_file_gives_the_same_output(model, method, tmp_path):
    own, target, losses = trainable(model, method), torch.randn(1, 3, 4, 6, 10), []
    start = [each.clone() for each in own.parameters()]
    optimizer = torch.optim.Adam([*model.parameters(), *own.parameters()], 0.01)
    with attach(model, own.method) as attached:
        for _ in range(20):
            attached.set_step(5, 10)
            optimizer.zero_grad()
            losses.append((predict(model) - target).square().mean())
            losses[-1].backward()
            optimizer.step()
        trained = predict(model)
    assert losses[-1] < 0.7 * losses[0]
    assert all(not torch.equal(*pair) for pair in zip(start, own.parameters(), strict=True))
    assert model.transformer_blocks[0].attn1.to_q.weight.grad.any()

    own.write(tmp_path / "file")
    stored = changed(method, checkpoint=tmp_path / "file")
    with attach(model, stored) as attached:
        attached.set_step(5, 10)
        assert torch.equal(predict(model), trained)
    torch.testing.assert_close(trainable(model, stored).state_dict(), own.state_dict())


@pytest.mark.parametrize("how", ["cast", "autocast", "submodule", "checkpointing"])
def test_the_parameters_get_the_same_gradients_however_the_model_runs(model, how):
    own = trainable(model, SLA(density=1, **FORCED))  # so that rounding cannot choose other blocks

    def gradients():
        with attach(model, own.method) as attached:
            attached.set_step(5, 10)
            with torch.autocast("cpu", enabled=how == "autocast" and bool(found)):
                loss = predict(model).float().square().sum()
            return torch.cat([x.flatten() for x in torch.autograd.grad(loss, [*own.parameters()])])

    found = []
    found.append(gradients())
    if how == "submodule":
        model.sla = own
    if how in ("cast", "submodule"):
        model.bfloat16()
    if how == "checkpointing":
        model.enable_gradient_checkpointing()
    assert distance(gradients().float(), found[0]) < (1e-6 if how == "checkpointing" else 0.05)


def test_only_sparse_layers_get_parameters_and_any_other_is_refused(model):
    assert [*trainable(model, SLA(layers=1, **FORCED)).layers] == ["transformer_blocks/1/attn1"]
    other = tiny.CASES["wan"]
    with (
        attach(pipe := tiny.shared_pipe("wan"), trainable(model, SLA(**FORCED)).method),
        pytest.raises(DiffAttnError, match="no parameters that fit"),
    ):
        other.run(pipe)


def test_a_pipeline_can_serve_as_the_forward_pass_in_inference_mode(tmp_path):
    case, pipe = tiny.CASES["wan 2.2"], tiny.shared_pipe("wan 2.2")
    own = Trainable(SLA(**FORCED), pipe, torch.inference_mode()(lambda: case.run(pipe)))
    assert not any(each.is_inference() for each in own.parameters())
    assert {name.split("/")[0] for name in own.layers} == {"transformer", "transformer_2"}
    own.write(tmp_path / "file")
    results = []
    for method in (own.method, SLA(checkpoint=tmp_path / "file", **FORCED)):
        with attach(pipe, method):
            results.append(case.run(pipe))
    assert torch.equal(*results)


def test_what_cannot_be_trained_is_refused(model):
    plain = predict(model)
    for method, message in [
        (Piecewise(), "learns nothing"),
        (SLA(), "nothing to learn"),
        (SLA(checkpoint=conformance.stored_file("SLA", "wan"), **FORCED), "another model"),
    ]:
        with pytest.raises(DiffAttnError, match=message):
            trainable(model, method)
    assert torch.equal(predict(model), plain)


@pytest.mark.parametrize("variant", ["grouped", "pisa"])
def test_a_model_under_piecewise_and_word_edits_has_its_true_gradient(model, variant):
    weight = model.transformer_blocks[0].attn1.to_k.weight
    # The second pass of a generation keeps the first one's blocks, and tiny steps keep its pairs.
    method = Piecewise(0.3, variant=variant, regroup_every=100, **FORCED)
    target = torch.randn(1, 3, 4, 6, 10)
    with attach(model, method, Reweight({3: 5})) as attached:

        def loss():
            attached.set_step(5, 10)
            return (predict(model).double() * target).sum()

        (gradient,) = torch.autograd.grad(loss(), weight)
        step, ends = 1e-3 * gradient / gradient.norm(), []
        with torch.no_grad():
            for change in (step, -2 * step):
                weight += change
                ends.append(loss())
    assert (ends[0] - ends[1]).item() / 2e-3 == pytest.approx(gradient.norm().item(), rel=0.01)
