"""Replaces a checkpoint directory atomically, and touches no file there that a save did not write.

A save is staged in a hidden directory. One rename commits it, and then its files are moved into place. If
that is interrupted, the next save or load completes it. A file lock serializes saves and loads.
"""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from filelock import FileLock

from omegabuffer.core.versions import validate_version

STATE_FILE = "omegabuffer.pt"
METADATA_FILE = "buffer_metadata.json"
PARTS = ("storage", "sampler", "writer", "rng_state")
# Kept in both files above. A stock buffer's save into the same directory rewrites the second without it.
_SAVE_ID = "omegabuffer_save"
_STAGING, _STAGED, _LOCK = ".omegabuffer-saving", ".omegabuffer-saved", ".omegabuffer-lock"
_VERSION_1_STAGED = ".saved"
_TOP_LEVEL = {*PARTS, STATE_FILE, METADATA_FILE, "transform.t", _LOCK}


@contextmanager
def stage_save(directory: Path, state: dict[str, Any], memmap_directory: Path | None) -> Iterator[Path]:
    """Yields the directory for TorchRL to write into, then adds our state and replaces the last checkpoint.

    Args:
        directory: The checkpoint's.
        state: Ours.
        live_storage: Where the buffer's rows are memory-mapped, if they are. If that is the checkpoint's own
            storage directory, they must stay there, so the save is made in place.
    """
    directory.mkdir(parents=True, exist_ok=True)
    (directory / _LOCK).touch()
    with lock_directory(directory):
        if (
            memmap_directory
            and memmap_directory.name == "storage"
            and memmap_directory.parent.samefile(directory)
        ):
            yield memmap_directory.parent
            _write_state(directory, state, None)
            return
        staging = directory / _STAGING
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
            _write_state(staging, state, _list_files(staging))
            _validate_replaceable(directory, _list_files(staging))
            staging.rename(directory / _STAGED)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        _commit_staged(directory / _STAGED)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Locks a directory against other saves, and completes a save that was interrupted there."""
    # Only a saver creates the lock file, so loading adds nothing to a directory.
    file = directory / _LOCK
    with FileLock(file, preserve_lock_file=True) if os.access(file, os.W_OK) else nullcontext():
        legacy_staged = directory / _VERSION_1_STAGED
        if legacy_staged.is_dir() and {entry.name for entry in legacy_staged.iterdir()} <= _TOP_LEVEL:
            _commit_staged(legacy_staged)
        if (directory / _STAGED).is_dir():
            _commit_staged(directory / _STAGED)
        yield


def read_state(directory: Path, *, mmap: bool = False) -> dict[str, Any] | None:
    """Returns our part of the checkpoint in a directory, or None if a stock buffer saved there last."""
    if not (directory / STATE_FILE).exists():
        return None
    state = torch.load(directory / STATE_FILE, map_location="cpu", weights_only=True, mmap=mmap)
    validate_version(state)
    if _SAVE_ID not in state or state["empty"]:
        return state
    save_id = json.loads((directory / METADATA_FILE).read_text()).get(_SAVE_ID)
    if save_id not in (None, state[_SAVE_ID]):
        raise RuntimeError("its files come from two different saves")
    return state if save_id else None


@contextmanager
def translate_errors(subject: str) -> Iterator[None]:
    """Converts the errors that a damaged checkpoint causes to one ValueError."""
    try:
        yield
    except (OSError, EOFError, KeyError, RuntimeError, UnpicklingError, json.JSONDecodeError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise ValueError(
            f"{subject} is cut off or damaged ({type(error).__name__}: {cause}). "
            "Load an earlier checkpoint. The buffer is unchanged."
        ) from error


def _write_state(directory: Path, state: dict[str, Any], files: list[str] | None) -> None:
    """Adds our file to TorchRL's, with a manifest of those unless the save is in place."""
    save_id = uuid.uuid4().hex
    if not state["empty"]:
        metadata = json.loads((directory / METADATA_FILE).read_text())
        (directory / METADATA_FILE).write_text(json.dumps({**metadata, _SAVE_ID: save_id}))
    sizes = None if files is None else {name: (directory / name).stat().st_size for name in files}
    torch.save({**state, _SAVE_ID: save_id, "files": sizes}, directory / STATE_FILE)


def _list_files(directory: Path) -> list[str]:
    return [file.relative_to(directory).as_posix() for file in directory.rglob("*") if file.is_file()]


def _read_manifest(directory: Path) -> set[str] | None:
    """Returns the files that the last save wrote, or None if it has no manifest."""
    with suppress(ValueError), translate_errors("The checkpoint"):
        files = (read_state(directory, mmap=True) or {}).get("files")
        return None if files is None else {*files, STATE_FILE}
    return None


def _validate_replaceable(directory: Path, names: list[str]) -> None:
    saved = _read_manifest(directory)
    if saved is None and ((directory / METADATA_FILE).exists() or (directory / STATE_FILE).exists()):
        return
    for name in names:
        target = directory / name
        blocking_files = [path for path in target.parents if path.is_file()]
        if blocking_files or (target.exists() and name not in (saved or ())):
            raise FileExistsError(
                f"dumps(path={str(directory)!r}) would overwrite {(blocking_files or [target])[0]}, "
                "which is not in the checkpoint manifest. No files were changed."
            )


def _commit_staged(staged: Path) -> None:
    directory = staged.parent
    if (staged / STATE_FILE).exists():
        for name in (_read_manifest(directory) or set()) - {
            *_list_files(staged),
            *_read_staged_manifest(staged),
        }:
            _delete_saved_file(directory, name)
    # Our file goes last, so that a restarted commit can still read the previous manifest.
    for name in sorted(_list_files(staged), key=lambda name: name == STATE_FILE):
        target = directory / name
        target.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            shutil.copymode(target, staged / name)
        if name != _LOCK:
            # Renaming over a file makes some file systems write the new one out at once, which is slow.
            target.unlink(missing_ok=True)
            shutil.move(staged / name, target)
    shutil.rmtree(staged)


def _read_staged_manifest(staged: Path) -> list[str]:
    state = torch.load(staged / STATE_FILE, map_location="cpu", weights_only=True, mmap=True)
    return list(state.get("files") or ())


def _delete_saved_file(directory: Path, name: str) -> None:
    """Deletes a file of an earlier save, and the directorys that this empties. Its name is not trusted."""
    file = directory.resolve() / name
    if (
        file.resolve() != file
        or not file.is_relative_to(directory.resolve())
        or Path(name).parts[0] not in _TOP_LEVEL
    ):
        return
    file.unlink(missing_ok=True)
    with suppress(OSError):
        for parent in Path(name).parents[:-1]:
            (directory / parent).rmdir()
