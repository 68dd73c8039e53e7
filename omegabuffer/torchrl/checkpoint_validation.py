"""Checks that a checkpoint's directory is complete, and that TorchRL would execute none of it as code."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict

from omegabuffer.torchrl.checkpoint import METADATA_FILE, PARTS, read_state, translate_errors

_TENSORDICT_DIRECTORIES = (*PARTS, "storage/compressed_data")
_TENSORDICT_PICKLES = ("other.pickle", "pickle.pkl")
_TORCH_FILES = ("transform.t", "sampler/*.pt")
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def validate_checkpoint(directory: Path) -> dict[str, Any] | None:
    """Returns our state, or None for a stock buffer's checkpoint. Raises if it is unsafe or damaged."""
    with translate_errors(f"The checkpoint at {directory}"):
        state = read_state(directory)
        if state is not None and state["empty"]:
            return state
        _reject_pickles(directory)
        manifest = state and (state.get("files") or state.get("file_sizes"))
        for name, size in (manifest or _compute_file_sizes(directory)).items():
            if (directory / name).stat().st_size < size:
                raise EOFError(f"{name} is shorter than when it was saved")
        json.loads((directory / METADATA_FILE).read_text())
        _dry_run_load(directory)
    return state


def has_column(directory: Path, key: str) -> bool:
    """Whether the saved rows of a tensor storage have a key."""
    metadata = directory / "storage" / "meta.json"
    return metadata.exists() and key in json.loads(metadata.read_text())


def _reject_pickles(directory: Path) -> None:
    for file in (
        file for part in PARTS for name in _TENSORDICT_PICKLES for file in (directory / part).rglob(name)
    ):
        raise _make_unsafe_error(file, "pickled Python objects")


def _dry_run_load(directory: Path) -> None:
    """Reads what TorchRL will, with unpickling and evaluation disabled, wherever the metadata may lead."""
    for path in (directory / name for name in _TENSORDICT_DIRECTORIES):
        if path.is_file() or (path / "meta.json").exists():
            try:
                TensorDict.load_memmap(path, device=torch.device("meta"), allow_pickle=False)
            except (RuntimeError, ValueError) as error:
                raise (
                    _make_unsafe_error(path, "pickled Python objects") if "pickle" in str(error) else error
                ) from None
    for file in (file for pattern in _TORCH_FILES for file in directory.glob(pattern)):
        torch.load(file, map_location="cpu", weights_only=True)
    metadata = directory / "storage" / "metadata.json"
    if (directory / "storage" / "data_indices.json").exists():

        def validate_dtype(entry: dict[str, Any]) -> None:
            # TorchRL's loader of compressed rows evaluates a name that it does not know.
            if entry.get("__type__") == "torch.dtype" and str(entry.get("value")) not in _DTYPES:
                raise _make_unsafe_error(metadata, "a dtype that torch does not have")

        json.loads(metadata.read_text(), object_hook=validate_dtype)


def _make_unsafe_error(path: Path, content: str) -> ValueError:
    return ValueError(
        f"{path} holds {content}, and loading that could run code. "
        "Store only tensors and strings in rows. The buffer is unchanged."
    )


def _compute_file_sizes(directory: Path) -> dict[str, int]:
    """A stock checkpoint lists no sizes, but the shapes in its metadata give them."""
    sizes = {}
    for file in (file for part in PARTS for file in (directory / part).rglob("meta.json")):
        for key, entry in json.loads(file.read_text()).items():
            tensor = file.with_name(f"{Path(key).name}.memmap")
            if isinstance(entry, dict) and "dtype" in entry and tensor.exists():
                size = math.prod(entry["shape"]) * _DTYPES[entry["dtype"]].itemsize
                sizes[tensor.relative_to(directory).as_posix()] = size
    return sizes
