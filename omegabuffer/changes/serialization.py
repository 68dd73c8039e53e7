"""Converts beliefs to and from the built-in values and tensors of a state dict."""

from typing import Any

import numpy as np

FORMAT_VERSION = 1


def serialize_value(value: Any) -> Any:
    """Recursively converts named tuples to tuples, and NumPy arrays to tensors."""
    if isinstance(value, tuple):
        return tuple(serialize_value(item) for item in value)
    if isinstance(value, np.ndarray):
        import torch

        return torch.from_numpy(value.copy(order="K"))
    return value.item() if isinstance(value, np.generic) else value


def deserialize_value(saved: Any, template: Any) -> Any:
    """Inverts `serialize_value`, taking the types and shapes from `template`."""
    if isinstance(template, tuple):
        # Fields that an older state lacks take their values from `template`.
        return type(template)(*map(deserialize_value, saved, template), *template[len(saved) :])
    if not hasattr(template, "shape"):
        return saved
    if np.shape(saved) != template.shape:
        raise ValueError(
            f"a saved array has shape {tuple(np.shape(saved))}, but the model expects {tuple(template.shape)}"
        )
    return saved.cpu().numpy().copy(order="K") if isinstance(template, np.ndarray) else saved.to(template)


def validate_state_header(state: dict[str, Any], expected_kind: str) -> None:
    """Raises ValueError unless `state` has the current format version and `expected_kind`."""
    if state.get("format") != FORMAT_VERSION:
        raise ValueError(
            f"the saved state has format {state.get('format')!r}; this version reads {FORMAT_VERSION}"
        )
    if state["kind"] != expected_kind:
        raise ValueError(f"the saved state has kind {state['kind']!r}, expected {expected_kind!r}")
