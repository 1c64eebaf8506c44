"""HighResolution. What each of its methods does is in tests/processors/test_high_resolution.py."""

from diffattn import HighResolution
from tests.trials import WITH_ITSELF, Trial


def entropy_alone(case):
    return HighResolution(method="none", trained_size=case.trained_size)


def refused(name):
    return {"audioldm2": "pictures or video", "stable audio": "pictures or video"}.get(name)


TRIALS = {
    "HighResolution": Trial(
        WITH_ITSELF,
        entropy_alone,
        {"entropy_power": 0.5},
        lambda _: HighResolution(trained_size=(4096, 4096)),
        refused=refused,
        cases=(
            "sd",
            "sd3",
            "flux",
            "flux2",
            "qwen-image",
            "z-image",
            "pixart",
            "sana",
            "ddpm",
            "audioldm2",
            "stable audio",
        ),
    )
}
