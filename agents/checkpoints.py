"""Loads a checkpoint of any format version, to resume its run or to initialise another."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from omegabuffer.agents.replay import get_saved_rows
from omegabuffer.agents.rollout import RolloutCollector
from omegabuffer.agents.saved_settings import is_user_code
from omegabuffer.agents.settings import Settings
from omegabuffer.agents.trainer import Trainer
from omegabuffer.agents.units import Units
from omegabuffer.migrations.agents import upgrade_checkpoint
from omegabuffer.runs.directory import CHECKPOINT_FILE, read_settings, read_tensors

# The saved networks and rows are valid only for their original values of these settings.
_IMMUTABLE_ON_INIT = ("agent", "context", "hidden", "reward_scale")


def read_checkpoint(settings: Settings) -> dict[str, Any]:
    """Returns the checkpoint in `settings.out`, migrated to the current format."""
    path = settings.out / CHECKPOINT_FILE
    state = read_tensors(path)
    if state["version"] > 1:
        return state
    with closing(RolloutCollector(settings)) as collector:
        units = collector.units
    with translate_load_errors(path):
        upgraded = upgrade_checkpoint(
            state,
            observation_size=units.observation_size,
            action_size=units.action_size,
            hidden=settings.hidden,
            has_context=settings.context is not None,
        )
    return upgraded | {"units": units.to_dict()}


def load_init_run(trainer: Trainer) -> None:
    """Loads the agent, optimiser state and rows of the run in `trainer.settings.init` into `trainer`."""
    settings, init_directory = trainer.settings, Path(trainer.settings.init)
    source = Settings.from_run(
        init_directory, settings.env if is_user_code(read_settings(init_directory)["env"]) else None
    )
    for name in _IMMUTABLE_ON_INIT:
        if (saved := getattr(source, name)) != getattr(settings, name):
            raise ValueError(f"init={init_directory} requires {name}={saved}, got {getattr(settings, name)}")
    state = read_checkpoint(source)
    with translate_load_errors(init_directory / CHECKPOINT_FILE):
        trainer.units.load_observation_scale(Units.from_dict(state["units"]))
        trainer.agent.load_state_dict(state["agent"])
        rows = get_saved_rows(state["replay"])
    # The new run starts at step 0, so these rows get negative steps.
    rows["run_step"] = rows["run_step"] - rows["run_step"][-1] - 1
    trainer.write_source_rows(rows)


@contextmanager
def translate_load_errors(path: Path) -> Iterator[None]:
    """Converts an error from loading incompatible state into a ValueError that names `path`."""
    try:
        yield
    except (RuntimeError, LookupError, TypeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise ValueError(f"{path} is incompatible with this agent and environment: {reason}") from error
