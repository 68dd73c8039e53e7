"""Names the output directory of a run whose `Settings.out` is omitted."""

import re
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from omegabuffer.agents.settings import Settings


def get_default_directory(settings: "Settings", *, include_context: bool) -> Path:
    """Returns `runs/ENV-AGENT-REPLAY-SEED`, with `settings.context` after the agent if `include_context`."""
    context = [settings.context] if include_context else []
    parts = [settings.env_name, settings.agent, *context, settings.replay, str(settings.seed)]
    if settings.init is not None:
        parts += ["from", Path(settings.init).resolve().name]
    name = re.sub(r"[<>()]", "", "-".join(parts).replace("/", "-"))
    if not callable(settings.env):
        return Path("runs", name)
    # Two functions with the same name may build different tasks, so each run gets a new directory.
    candidates = (Path("runs", f"{name}-{number}") for number in count(1))
    return next(directory for directory in candidates if not directory.exists())
