"""Reading a text file in whichever encoding an editor or a spreadsheet saved it."""

import codecs
import re
import warnings
from pathlib import Path

from diffattn.errors import SettingError

# The UTF-32 marks come first, because one of them begins like UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CODE_PAGES = [f"cp{number}" for number in (*range(1250, 1259), 874, 932, 936, 949, 950)]
# Other alphabets read as cp1252 give runs of accented letters, or signs in the middle of words.
_NOT_WESTERN = re.compile(r"[À-ÿ]{3}|[À-ÿƒˆ†‡‰¡-¿]{4}|[a-zÀ-ÿ][¹³¼¾¿£¥¯][a-zÀ-ÿ]|\ufffd")
_SAMPLE = 2**16


def read_text(path: Path, most_bytes: int, encoding: str | None = None) -> str:
    """The file's text, with \\n for every line end."""
    with path.open("rb") as file:
        data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise SettingError(f"It is beyond the limit of {most_bytes // 2**20} MiB. Split it.")
    chosen = encoding or _unicode_encoding(data)
    try:
        text = _with_plain_line_ends(data.decode(chosen or _code_page(data)))
    except LookupError:
        raise SettingError(f"There is no encoding {encoding!r}. Try cp1252 or utf-16.") from None
    except UnicodeDecodeError as error:
        before = _with_plain_line_ends(data[: error.start].decode(chosen or "latin-1", "replace"))
        line = before.count("\n") + 1
        raise SettingError(
            f"line {line} is not {chosen or 'in one encoding'}. Save the file as UTF-8."
        ) from None
    if "\0" in text:
        raise SettingError("It is not text. From a spreadsheet, save it as CSV.")
    if not chosen:
        number, sample = next(
            ((n, line) for n, line in enumerate(text.split("\n"), 1) if not line.isascii()), (1, "")
        )
        warnings.warn(
            f"{path} is not UTF-8. As {_code_page(data)}, line {number} reads {sample[:60]!r}. "
            "If that is wrong, save it as UTF-8 or name its encoding.",
            stacklevel=2,
        )
    return text.replace("\ufeff", "").removesuffix("\x1a")


def _with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _unicode_encoding(data: bytes) -> str | None:
    for mark, name in _MARKS.items():
        if data.startswith(mark):
            return name
    if b"\0" in data:
        even, odd = (data[start:_SAMPLE:2].count(0) for start in (0, 1))
        if max(even, odd) > 8 * min(even, odd) and len(data) % 2 == 0:
            return "utf-16-le" if odd > even else "utf-16-be"
        return "latin-1"  # which reads anything, so that the file is refused as not text
    text = data.decode("utf-8", "replace")
    broken = text.count("\ufffd") - data.count("\ufffd".encode())
    sound = len(text) - len(text.encode("ascii", "ignore")) - broken
    # UTF-8 with a damaged byte must be reported, not read whole as a code page.
    return "utf-8" if sound >= broken else None


def _code_page(data: bytes) -> str:
    sample = b"\n".join(line for line in data.splitlines() if not line.isascii())
    sample = sample[: sample.rfind(b"\n", 0, _SAMPLE)] if len(sample) > _SAMPLE else sample
    if not _NOT_WESTERN.search(sample.decode("cp1252", "replace")):
        return "cp1252"
    import charset_normalizer

    guess = charset_normalizer.from_bytes(sample, cp_isolation=_CODE_PAGES).best()
    return guess.encoding if guess else "cp1252"
