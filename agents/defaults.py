"""Default hyperparameters for each `Settings.size` and environment."""

import math
from typing import Any

POINT_MASS = ("rotate", "rotate-fast", "switch", "goal")
# Rows are written to the buffer at the end of an episode, or at this interval within a longer one.
WRITE_STEPS = 100

# Table 2 of the paper, which gives no run length.
PAPER_DEFAULTS = {
    "context": "paper",
    "steps": 1_000_000,
    "hidden": 256,
    "batch_size": 256,
    "learning_rate": 3e-4,
    "gamma": 0.99,
    "tau": 0.005,
    "temperature": 1.0,
    "reward_scale": 1.0,
    "random_steps": 10_000,
    "random_episodes": 0,
}
_SMALL_DEFAULTS = PAPER_DEFAULTS | {
    "context": "predictive",
    "steps": 40_000,
    "hidden": 96,
    "batch_size": 128,
    "learning_rate": 1e-3,
    "gamma": 0.95,
    "tau": 0.02,
    "temperature": math.exp(-2),
    "random_steps": 0,
    "random_episodes": 10,
}
_SMALL_DCLAW_DEFAULTS = _SMALL_DEFAULTS | {"steps": 48_000, "reward_scale": 0.1}
_SMALL_POINT_MASS_DEFAULTS = _SMALL_DEFAULTS | {
    "steps": 10_000,
    "hidden": 64,
    "learning_rate": 2e-3,
    "gamma": 0.9,
}


def get_defaults(size: str, env_name: str) -> dict[str, Any]:
    """Returns the default of each setting that depends on `size` and `env_name`."""
    if size == "paper":
        return PAPER_DEFAULTS
    if env_name in POINT_MASS:
        return _SMALL_POINT_MASS_DEFAULTS
    return _SMALL_DCLAW_DEFAULTS if env_name.startswith("dclaw") else _SMALL_DEFAULTS
