"""What decides a job's output and is not in its name: above all, the content of its files."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from diffattn.core.call_defaults import CALL_DEFAULTS
from diffattn.jobs import files
from diffattn.jobs.batch.jobs import Job, Setup

_INDEXES = ("model_index.json", "modular_model_index.json")
_OF_A_TOKENIZER = ("tokenizer.json", "vocab.json", "merges.txt", ".model", ".jinja")
_OF_A_MODEL = (".safetensors", ".gguf", "config.json", CALL_DEFAULTS, *_INDEXES, *_OF_A_TOKENIZER)
# A smaller file is read in every run, so that not even a change within a clock's tick is missed.
REMEMBERED_BYTES = 2**20


class Inputs:
    """A file is read once in a run. A large one is not read again until it is touched."""

    def __init__(self, memory: Path) -> None:
        self._memory = memory
        self._remembered: dict[str, Any] = {}
        with contextlib.suppress(OSError, ValueError, TypeError):
            self._remembered.update(json.loads(memory.read_bytes()))
        self._by_setup: dict[Setup, dict[str, str]] = {}
        self._by_name: dict[str, tuple[str, float]] = {}

    def of(self, job: Job) -> dict[str, Any]:
        """As the manifest records it. It is empty for most jobs."""
        if job.setup not in self._by_setup:
            names = _texts(json.loads(job.setup.json))
            self._by_setup[job.setup] = {x: found for x in names if (found := self._read(x)[0])}
        given = {"files": self._by_setup[job.setup], "filename": job.filename}
        return {key: value for key, value in given.items() if value} | job.setup.switches

    def touched_after(self, job: Job, output: Path) -> list[str]:
        names = self.of(job).get("files", ())
        return [name for name in names if self._read(name)[1] > _touched(output.stat())]

    def remember(self) -> None:
        if self._remembered:
            files.write_text(self._memory, json.dumps(self._remembered))

    def _read(self, name: str) -> tuple[str, float]:
        """Its digest and when it was last touched, if the name is that of a file or a model."""
        if name not in self._by_name:
            self._by_name[name] = "", 0.0
            # What cannot be read fails its job when that runs, with a better message.
            with contextlib.suppress(OSError, ValueError):
                path = Path(os.path.expanduser(name))
                paths = [path] if path.is_file() else _model_files(path)
                listed = [(each.relative_to(path).as_posix(), self._digest(each)) for each in paths]
                latest = max(_touched(each.stat()) for each in paths)
                self._by_name[name] = digest(listed), latest
        return self._by_name[name]

    def _digest(self, path: Path) -> str:
        now, key = path.stat(), str(path.resolve())
        # Copying can keep a file's mtime, but not its ctime.
        stamp = [now.st_size, now.st_mtime_ns, now.st_ctime_ns, now.st_ino]
        match self._remembered.get(key):
            case [then, str(found)] if then == stamp:
                return found
        with path.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
        if now.st_size >= REMEMBERED_BYTES:
            self._remembered[key] = [stamp, found]
        return found


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _touched(status: os.stat_result) -> float:
    return max(status.st_mtime, status.st_ctime)


def _texts(value: Any) -> Iterator[str]:
    """Any setting of any method, a user's own too, may name a file."""
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
    elif isinstance(value, str) and 0 < len(value) < 4096:
        yield value


def _model_files(folder: Path) -> list[Path]:
    """Not whatever else lies there, such as outputs, or checkpoints that an index does not name."""
    found = [each for each in folder.iterdir() if each.name.endswith(_OF_A_MODEL)]
    if indexes := [each for each in found if each.name in _INDEXES]:
        parts = {folder / str(x) for each in indexes for x in json.loads(each.read_bytes())}
        found = [each for each in found if each.suffix == ".json"]
        for part in filter(Path.is_dir, parts & set(folder.iterdir())):
            found += [each for each in part.iterdir() if each.name.endswith(_OF_A_MODEL)]
    return sorted(x for x in found if x.is_file() and not x.name.startswith("."))
