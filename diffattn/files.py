"""Writing files whole or not at all, while other processes write to the same folder."""

import contextlib
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import filelock

from diffattn.errors import SettingError

FOLDER_LOCK = ".diffattn.lock"
_STAGING = ".diffattn-*.partial"


@contextlib.contextmanager
def locked(path: Path, blocking: bool = True) -> Iterator[None]:
    """Hold a lock file, and remove it afterwards. The system releases it if the process dies."""
    with filelock.FileLock(path).acquire(blocking=blocking):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows removes it on release
                path.unlink()


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yield a temporary hidden folder inside `folder`, for files that are then moved into place."""
    folder.mkdir(parents=True, exist_ok=True)
    stage = folder / _STAGING.replace("*", secrets.token_hex(8))
    with locked(Path(f"{stage}.lock")):
        stage.mkdir()
        try:
            yield stage
        finally:
            shutil.rmtree(stage, ignore_errors=True)


def remove_abandoned(folder: Path) -> None:
    """Remove the staging folders of processes that were killed."""
    for stage in {
        *folder.glob(_STAGING),
        *(x.with_suffix("") for x in folder.glob(f"{_STAGING}.lock")),
    }:
        with contextlib.suppress(filelock.Timeout), locked(Path(f"{stage}.lock"), blocking=False):
            shutil.rmtree(stage, ignore_errors=True)


def commit(staged: Mapping[Path, Path], outdated: Iterable[Path] = ()) -> None:
    """Move each staged file to the path that is its key, and remove the `outdated` files.

    If any move fails, all are undone. The last file appears last, in one step.
    """
    *others, last = staged
    for file in staged.values():
        with file.open("rb+") as opened:  # or a power cut could leave the name without the data
            os.fsync(opened.fileno())
    with contextlib.ExitStack() as undo:
        for old in filter(os.path.lexists, {*others, *outdated} - {last}):
            # Files of one set may lie in two folders, and a move cannot cross file systems.
            kept = staged.get(old, staged[last]).with_name(secrets.token_hex(8))
            undo.callback(os.replace, old.replace(kept), old)
        for path in others:
            undo.callback(staged[path].replace(path).unlink)
        staged[last].replace(last)
        undo.pop_all()


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, whose file replaces `path` once it is written whole."""
    with staging(path.parent) as stage:
        yield stage / path.name
        commit({path: stage / path.name})


def write_text(path: Path, text: str) -> None:
    with atomically(path) as partial:
        partial.write_bytes(text.encode("utf-8", "replace"))


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_among(path: Path, files: Iterable[Path]) -> bool:
    """Say whether `path` is one of these files, under whichever name."""
    return os.path.exists(path) and any(os.path.exists(x) and path.samefile(x) for x in files)


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse a path that cannot be written, or that is one of the job's `inputs`."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise SettingError(f"Cannot save to {path}: {folder} is not a writable folder.")
    if is_among(path, inputs):
        raise SettingError(f"Saving would replace {path}, which this job reads. Name another file.")
