"""Reads and writes the files of one run. Every write is atomic."""

import csv
import io
import json
import pickle
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from omegabuffer.files import open_atomic, remove_partial_files
from omegabuffer.runs.settings import serialize_settings, validate_resume_settings

SETTINGS_FILE, EPISODES_FILE, SCORES_FILE = "settings.json", "episodes.csv", "scores.csv"
CHECKPOINT_FILE, POLICY_FILE, LOCK_FILE = "checkpoint.pt", "policy.pt", ".lock"
FORMAT_VERSION = 1
TENSORS_VERSION = 2


class RunDirectory:
    """Writes a run to a directory that is new, or that contains a run with the same settings.

    Args:
        path: The directory.
        settings: The run's settings dataclass.
        mutable_names: The settings that may differ when the run resumes.

    Attributes:
        saved_settings: The contents of `settings.json` when the directory was opened; empty if it is new.
    """

    def __init__(self, path: Path, settings: Any, *, mutable_names: Collection[str] = ()) -> None:
        self.path = path
        self.saved_settings: dict[str, Any] = {}
        self._settings, self._mutable_names = settings, mutable_names
        self._validate_contents()

    def _validate_contents(self) -> None:
        path = self.path
        if (path / SETTINGS_FILE).exists():
            self.saved_settings = read_settings(path)
            validate_resume_settings(self._settings, self.saved_settings, path, self._mutable_names)
        elif any((path / name).exists() for name in (EPISODES_FILE, SCORES_FILE, CHECKPOINT_FILE)):
            raise ValueError(f"{path} contains results but no {SETTINGS_FILE}; choose another directory")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the directory and holds an exclusive lock on it, which process exit also releases."""
        from filelock import FileLock, Timeout  # A lazy import, to keep `--help` fast.

        self.path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.path).close()  # Fail before training if it is not writable.
        try:
            lock = FileLock(self.path / LOCK_FILE).acquire(blocking=False)
        except Timeout:
            raise ValueError(
                f"another run is writing to {self.path}; give each run its own directory"
            ) from None
        with lock:
            try:
                self._validate_contents()  # Another run may have written here since `__init__`.
                remove_partial_files(self.path)
                yield
            finally:
                with suppress(OSError):
                    (self.path / LOCK_FILE).unlink()

    @contextmanager
    def open_atomic(self, name: str) -> Iterator[BinaryIO]:
        """Opens a temporary file that is renamed to `name` when it is closed without an error."""
        try:
            with open_atomic(self.path / name) as file:
                yield file
        except OSError as error:
            error.filename = error.filename or str(self.path / name)  # ENOSPC carries no filename.
            raise

    def write_settings(self) -> None:
        self.write_json(SETTINGS_FILE, {"version": FORMAT_VERSION, **serialize_settings(self._settings)})

    def write_json(self, name: str, values: Mapping[str, Any]) -> None:
        with self.open_atomic(name) as file:
            file.write(json.dumps(values).encode())

    def write_rows(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Writes a CSV file with a column for each key that any row has."""
        text = io.StringIO()
        writer = csv.DictWriter(text, list({key: None for row in rows for key in row}), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        with self.open_atomic(name) as file:
            file.write(text.getvalue().encode())

    def write_tensors(self, name: str, state: dict[str, Any]) -> None:
        """Writes tensors and plain Python values, with the version of their format."""
        import torch  # A lazy import: reports do not need it.

        with self.open_atomic(name) as file:
            try:
                torch.save({"version": TENSORS_VERSION, **state}, file)
            except RuntimeError as error:
                if isinstance(error.__context__, OSError):  # PyTorch wraps ENOSPC in a RuntimeError.
                    raise error.__context__ from None
                raise


def read_tensors(path: Path) -> dict[str, Any]:
    """Loads the output of `RunDirectory.write_tensors` on the CPU, with `weights_only=True`."""
    import torch

    if not path.is_file():
        raise ValueError(f"{path} is missing")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        is_newer = state["version"] > TENSORS_VERSION
    except (RuntimeError, OSError, EOFError, LookupError, TypeError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path} is damaged, or was not written by a training run") from error
    if is_newer:
        raise ValueError(
            f"{path} has format {state['version']} and this omegabuffer reads up to {TENSORS_VERSION}; "
            "upgrade omegabuffer"
        )
    return state


def read_settings(directory: Path) -> dict[str, Any]:
    """Returns a run's settings without the "version" key, which the earliest agent runs lack."""
    settings = read_json(directory / SETTINGS_FILE)
    if (version := settings.pop("version", 1)) != FORMAT_VERSION:
        raise ValueError(f"{directory / SETTINGS_FILE} has format {version}; upgrade omegabuffer to read it")
    if settings.get("agent") == "sac-context":
        settings.setdefault("context", "paper")  # The only context in release 0.1.
    return settings


def read_json(path: Path) -> dict[str, Any]:
    content = read_bytes(path)
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is cut off or damaged") from error


def read_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise ValueError(f"{path} is missing")
    content = path.read_bytes()
    if not content.strip():
        raise ValueError(f"{path} is empty")
    return content
