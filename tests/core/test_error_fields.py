"""An error says which setting, method or prompt it is about."""

import pytest

import diffattn
from diffattn import DeLeak, Delta, DiffAttnError, Emphasis, Piecewise, Recipe, Reweight
from diffattn.extend import Output, Processor, SettingError
from tests import tiny


def refuse(*_):
    raise SettingError("No.")


class InEdits(Processor):
    def edits(self, call):
        refuse()


class InOutput(Processor):
    def edits(self, call):
        yield Output(refuse)


class InStepHook(Processor):
    def before_step(self, now):
        refuse()


@pytest.mark.parametrize(
    ("build", "field"),
    [
        (lambda: Piecewise(density=0), "Piecewise.density"),
        (lambda: Piecewise(densty=0.1), "Piecewise"),
        (lambda: DeLeak.from_settings({}), "DeLeak.subjects"),
        (lambda: Recipe(steps=0), "steps"),
        (lambda: Recipe(loras=[{"path": "a", "nonsense": 1}]), "loras"),
        (lambda: Recipe(processors=[{"name": "Piecewise", "density": 0}]), "Piecewise.density"),
    ],
)
def test_a_bad_setting_is_named(build, field):
    with pytest.raises(DiffAttnError) as caught:
        build()
    assert caught.value.field == field


@pytest.mark.parametrize(
    ("processor", "arguments", "field"),
    [
        (Reweight({"moon": 2}), {}, "Reweight.weights"),
        (Reweight({"cow": 2}, layers="nowhere"), {}, "Reweight.layers"),
        (Delta(), {}, "Delta"),
        (InEdits(), {}, "InEdits"),
        (InOutput(), {}, "InOutput"),
        (InStepHook(), {}, "InStepHook"),
        (Emphasis(), {"prompt": "a (cow:-1)"}, "prompt"),
        (Emphasis(), {"negative_prompt": "a (cow:-1)"}, "negative"),
        (Emphasis(), {"negative_prompt": "a BREAK " * 70}, "negative"),
    ],
)
def test_a_generation_names_the_processor_or_the_prompt(processor, arguments, field):
    pipe = tiny.shared_pipe("sd")
    with pytest.raises(DiffAttnError) as caught, diffattn.attach(pipe, processor):
        pipe(**{"prompt": "a cow", "num_inference_steps": 1, "output_type": "latent"} | arguments)
    assert caught.value.field == field
