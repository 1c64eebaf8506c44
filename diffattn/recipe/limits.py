"""Limits on the size of inputs, so that a typing mistake or a damaged file is refused at once."""

from diffattn.errors import SettingError

PROMPT_FILE_BYTES = 128 * 2**20
WORKBOOK_BYTES = 128 * 2**20  # unpacked, without its pictures
WORKBOOK_CELLS = 5_000_000
RECIPE_BYTES = 128 * 2**20  # with room for inline pictures
NESTING = 32
ALIASED_VALUES = 10_000_000  # that a YAML file's aliases may stand for
VALUES = 10_000_000  # in a file
YAML_VALUES = 2_000_000  # and in TOML, whose parsers need more room for each
COLUMNS = 1000
JOBS = 1_000_000
SETUPS = 500_000  # jobs that differ in more than prompts, seed and file name
PROMPT_CHARACTERS = 20_000
PIXELS = 8192 * 8192
FRAMES = 4096
VIDEO_PIXELS = 2**33
STEPS = 10_000
FPS = 1000
PROCESSORS = 64
SEEDS = 2**64


def check(amount: int, most: int, unit: str, remedy: str) -> None:
    if amount > most:
        raise SettingError(f"{amount:,} {unit} are beyond the limit of {most:,}. {remedy}.")


def checked_prompt(text: str) -> str:
    check(len(text), PROMPT_CHARACTERS, "characters in a prompt", "Shorten it")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SettingError(f"{text[:40]!r} holds a broken character. Type it anew.") from None
    return text
