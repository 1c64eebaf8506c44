"""The settings that a method takes by position."""

import pytest

import diffattn
from diffattn.errors import SettingError
from diffattn.extend import Processor


class _Mine(Processor):
    strength: float = 1.0
    words: tuple[str, ...]
    other: int = 0


def test_the_first_required_setting_can_be_given_by_position():
    mine = _Mine(["red"], other=2)
    assert mine == _Mine(words=["red"], other=2)
    assert mine.model_fields_set == {"words", "other"}


def test_a_class_can_name_its_positional_settings():
    assert diffattn.Piecewise(0.25).density == 0.25
    assert diffattn.HeadScale(0).strength == 0
    assert not diffattn.Piecewise().model_fields_set
    director = diffattn.SocialDirector({"man": (0, 0, 1, 1)}, [{"actor": "man", "action": "waves"}])
    assert director.events[0].action == "waves"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: _Mine(["red"], 2), "_Mine takes only 'words' by position"),
        (lambda: _Mine(["red"], words=["blue"]), "_Mine is given 'words' twice"),
        (_Mine, "_Mine needs the setting 'words'"),
        (lambda: diffattn.Entropy("cross"), "Entropy takes no setting by position"),
    ],
)
def test_a_wrong_call_names_the_class(build, message):
    with pytest.raises(SettingError, match=message):
        build()
