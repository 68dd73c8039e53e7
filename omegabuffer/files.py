"""Writes a file so that readers see either all of it or the earlier file."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def open_atomic(path: str | os.PathLike) -> Iterator[BinaryIO]:
    """Opens a binary file that takes the place of `path` once it is whole and on disk.

    If the block raises, an earlier file stays as it was and nothing else is left. An earlier file's
    permissions are kept. A symbolic link is itself replaced, so what it points at is never lost.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     with open_atomic(f"{directory}/note.txt") as file:
        ...         _ = file.write(b"whole")
        ...     os.listdir(directory)
        ['note.txt']
    """
    target = Path(path)
    if (target.exists() and not target.is_file()) or target.parent in (Path("/dev"), Path("/dev/fd")):
        # A device, a pipe or standard output can only be written in place.
        with target.open("wb") as file:
            yield file
        return
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.filename == str(partial):
            error.filename = os.fspath(path)  # The error must name the caller's path.
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: str | os.PathLike, text: str) -> None:
    """Replaces a file with UTF-8 text."""
    with open_atomic(path) as file:
        file.write(text.encode(errors="replace"))


def remove_partial_files(directory: Path) -> None:
    """Deletes what killed writers left in a directory. No other process may be writing there."""
    for partial in directory.glob(f".{'[0-9a-f]' * 16}.partial"):
        partial.unlink(missing_ok=True)
