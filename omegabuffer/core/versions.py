"""The version of what the core and its layers save. `omegabuffer.migrations` reads the earlier ones."""

import pickle
from typing import Any

FORMAT_VERSION = 3


def serialize_state(state: dict[str, Any]) -> bytes:
    """Serializes a temporary state for embedding in a pickle.

    Starting a process shares each tensor in a pickle, which fails for those that are freed right afterwards.
    """
    return pickle.dumps(state)


def deserialize_state(serialized: bytes) -> dict[str, Any]:
    """Inverts `serialize_state`, within a pickle that is being loaded anyway."""
    state = pickle.loads(serialized)
    validate_version(state)
    return state


def validate_version(state: dict[str, Any]) -> None:
    """Raises ValueError if `state` has a later format version than `FORMAT_VERSION`."""
    if state["version"] > FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint has format version {state['version']}, which is newer than version "
            f"{FORMAT_VERSION} that this omegabuffer reads. Upgrade omegabuffer. Nothing was loaded."
        )
