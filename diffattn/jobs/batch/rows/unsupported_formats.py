"""Refusing files such as RTF, HTML and PDF, whose lines would be mistaken for prompts."""

import re

from diffattn.errors import SettingError

_AS_TEXT, _AS_TABLE = "Save it as plain text", "Save it as CSV or .xlsx"
_BY_SUFFIX = {
    suffix: (kind, remedy)
    for suffixes, kind, remedy in [
        (".doc .docx .odt .pages .rtfd", "a word processor's document", _AS_TEXT),
        (".pdf", "a PDF", _AS_TEXT),
        (".xls .xlsb .ods .numbers", "a kind of spreadsheet that is not read", _AS_TABLE),
        (".parquet .arrow .feather", "a binary table", _AS_TABLE),
        (".zip .gz .7z .rar .tar", "an archive", "Unpack it"),
        (".png .jpg .jpeg .webp .gif .mp4", "a picture or video", "Give it as --recipe"),
        (".py .ipynb .sh .bat .ps1", "a program", "Put its prompts in a .txt file"),
    ]
    for suffix in suffixes.split()
}
_BY_START = {
    r"\{\\rtf": ("rich text (RTF)", f"{_AS_TEXT}; in TextEdit, choose Format, Make Plain Text"),
    r"%PDF-": ("a PDF", _AS_TEXT),
    r"(?i)<(?:!doctype html|html|head|meta|table|body)\b": ("a web page (HTML)", _AS_TEXT),
    r"<(?:\?xml|svg)\b": ("XML", f"{_AS_TEXT} or CSV"),
    r"MIME-Version:": ("a web archive (MHTML)", _AS_TEXT),
    r"\\documentclass": ("LaTeX", _AS_TEXT),
    r"version https://git-lfs": ("a pointer of Git LFS", "Run git lfs pull"),
}
_MARKDOWN = re.compile(r"^(?:#{1,6} |[-*] |\d+\. |```|\|)", re.MULTILINE)


def check_suffix(suffix: str) -> None:
    if suffix in _BY_SUFFIX:
        raise _refusal(*_BY_SUFFIX[suffix])


def check_text(text: str, suffix: str) -> None:
    start = text[:1000].lstrip()
    for pattern, (kind, remedy) in _BY_START.items():
        if re.match(pattern, start):
            raise _refusal(kind, remedy)
    if suffix in (".md", ".markdown") and _MARKDOWN.search(text):
        raise _refusal("Markdown", "Put one prompt on each line of a .txt file")


def _refusal(kind: str, remedy: str) -> SettingError:
    return SettingError(f"It is {kind}, and no list of prompts. {remedy}.")
