"""Reading a text file in whichever encoding an editor or a spreadsheet saved it."""

import re
import warnings
from pathlib import Path

import chardet

from diffattn.errors import SettingError

# Unicode, and the Windows code page of each script. A few lines cannot tell the Latin ones apart.
_LIKELY = [
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1251", "cp1253", "cp1255", "cp1256", "cp874"),
    *("cp932", "cp949", "gb18030", "big5hkscs"),
]
_FENCE = re.compile(r"(\s*+)```\w*+(?=\n)")
_LINE_END = re.compile(r"\r\n?")


def read_text(path: Path, most_bytes: int, encoding: str | None = None) -> str:
    """Read and decode a text file, with every line ending in \\n."""
    with path.open("rb") as file:
        data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise SettingError(f"It is beyond the limit of {most_bytes // 2**20} MiB. Split it.")
    body = data.removesuffix(b"\x1a")  # the mark with which DOS ends a file
    name = (
        encoding
        or chardet.detect(body, max_bytes=most_bytes, include_encodings=_LIKELY)["encoding"]
    )
    if name is None:
        raise SettingError("It is not text. From a spreadsheet, save it as CSV or .xlsx.")
    try:
        text = _LINE_END.sub("\n", data.decode(name))
    except (LookupError, UnicodeDecodeError) as error:
        raise SettingError(f"It cannot be read as {name}: {error}. Save it as UTF-8.") from None
    if not (encoding or name.lower().startswith("utf") or text.isascii()):
        sample = next(line for line in text.split("\n") if not line.isascii())
        warnings.warn(
            f"{path} is not UTF-8, and is read as {name}: {sample[:60]!r}. If that is wrong, save "
            "it as UTF-8 or give --encoding.",
            stacklevel=2,
        )
    return _unfenced(text.replace("\ufeff", "").removesuffix("\x1a"))


def _unfenced(text: str) -> str:
    """Remove the Markdown code fence around a text, and keep its line numbers."""
    if (fence := _FENCE.match(text)) and (rest := text[fence.end() :].rstrip()).endswith("\n```"):
        return fence[1] + rest.removesuffix("```")
    return text
