"""The settings of one training run. Imports nothing slow, so that the command line can read them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from omegabuffer.agents.defaults import POINT_MASS, get_defaults
from omegabuffer.agents.fault_options import get_fault_arguments
from omegabuffer.agents.output_directory import get_default_directory
from omegabuffer.agents.saved_settings import read_agent_settings, read_inherited_settings
from omegabuffer.agents.settings_validation import validate_combinations, validate_settings
from omegabuffer.runs.directory import SETTINGS_FILE, read_settings
from omegabuffer.runs.settings import define_setting, format_value

AGENTS = ("sac", "sac-context")
CONTEXTS = ("predictive", "paper")
REPLAYS = (
    "omega",
    "paper",
    "uniform",
    "window",
    "recency",
    "geometric",
    "ere",
    "prioritized",
    "two-sample",
    "oracle",
)
SIZES = ("small", "paper")
DRIFTS = ("mass", "friction", "gravity", "gain")
BY_SIZE: Any = None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The configuration of a training run. Each field is also an option of `omegabuffer train`.

    `filled` resolves omitted fields. In Python, `env` may also be a function
    that returns a Gymnasium environment.

    Example:
        >>> Settings(env="rotate", size="small").filled().hidden
        64
    """

    env: str | Callable[[], Any] = define_setting(  # noqa: RUF009
        "dclaw",
        f"dclaw, dclaw-slow, windvel, {', '.join(POINT_MASS)}, or a Gymnasium id with continuous actions",
    )
    agent: str = define_setting("sac", "sac-context also reads the last 15 steps", AGENTS)
    context: str = define_setting(
        BY_SIZE, "how sac-context learns its context; paper is as published", CONTEXTS
    )
    replay: str = define_setting("omega", "how rows are replayed; paper is ω as published", REPLAYS)
    drift_speed: float = define_setting(1.0, "multiplies the speed of the drift; 0 stops it")
    drift: str = define_setting(None, "what drifts in a Gymnasium MuJoCo task", DRIFTS)
    episode_steps: int = define_setting(None, "time limit of a Gymnasium task, in steps")
    fault_step: int = define_setting(None, "a fault begins with the first episode after this many steps")
    fault_gains: str = define_setting(
        None, "the fault's MOTOR:GAIN pairs; 0:-1,3:0 reverses motor 0, disables 3"
    )
    fault_reward: str = define_setting(
        None, "the fault reverses the reward: all, or one term of the step's info, such as reward_forward"
    )
    fault_swaps: str = define_setting(None, "the fault's MOTOR:MOTOR pairs, whose commands are exchanged")
    fault_delay: int = define_setting(None, "the fault delays actions by this many steps")
    fault_sensor_offsets: str = define_setting(None, "the fault's INDEX:OFFSET pairs, added to observations")
    fault_target_speed: float = define_setting(None, "the fault rewards this forward speed, not the highest")
    fault_payload: str = define_setting(None, "the fault's BODY:KILOGRAMS pairs, as in torso:5")
    fault_friction: float = define_setting(None, "the fault multiplies friction by this factor")
    fault_gravity: float = define_setting(None, "the fault multiplies gravity by this factor")
    fault_wind: float = define_setting(None, "the fault applies this force along x to every body, in newtons")
    fault_joint_ranges: str = define_setting(None, "the fault's JOINT:FACTOR pairs, which scale joint limits")
    fault_schedule: str = define_setting(
        None, "faults that replace each other, as in '5000 gains=0:-1 delay=1; 9000 gravity=2; 12000'"
    )
    size: str = define_setting("small", "small suits a laptop; paper is the paper's Table 2", SIZES)
    steps: int = define_setting(BY_SIZE, "steps to train for, rounded up to whole episodes")
    seed: int = define_setting(0, "seeds the environment, the agent and the replay")
    out: Path = define_setting(None, "output directory; a run in it resumes (default: under runs/)")  # noqa: RUF009
    init: Path = define_setting(None, "a run whose agent and rows to start from", metavar="RUN")  # noqa: RUF009

    window: int = define_setting(1000, "window size of window replay, in rows")
    oracle_width: float = define_setting(
        0.2, "distance between tasks at which oracle replay's weight falls to 0.6"
    )
    capacity: int = define_setting(1_000_000, "rows in the buffer")

    hidden: int = define_setting(BY_SIZE, "units in each hidden layer")
    batch_size: int = define_setting(BY_SIZE, "rows in one update")
    learning_rate: float = define_setting(BY_SIZE, "Adam's learning rate")
    gamma: float = define_setting(BY_SIZE, "the discount")
    tau: float = define_setting(BY_SIZE, "the target critic's update rate")
    temperature: float = define_setting(BY_SIZE, "the initial entropy coefficient")
    reward_scale: float = define_setting(BY_SIZE, "multiplies the rewards that the agent learns from")
    random_steps: int = define_setting(BY_SIZE, "act at random for at least this many steps")
    random_episodes: int = define_setting(BY_SIZE, "act at random for at least this many episodes")

    eval_episodes: int = define_setting(
        0, "deterministic episodes per evaluation; the paper has 50 on WindVel, 5 on D'Claw"
    )
    eval_every: int = define_setting(20, "training episodes between evaluations")
    device: str = define_setting("cpu", "device of the agent's networks")
    threads: int = define_setting(1, "CPU threads")
    eager: bool = define_setting(False, "run the agent as eager PyTorch, which is slower but can be debugged")
    checkpoint_seconds: float = define_setting(60.0, "time between checkpoints; 0 saves none")
    plot: bool = define_setting(True, "write curve.png")
    progress: bool = define_setting(True, "show a progress bar")
    tensorboard: bool = define_setting(False, "also log to TensorBoard, in the output directory")
    video: bool = define_setting(False, "record one episode of the trained agent as episode.gif")

    def __new__(cls, **arguments: Any) -> "Settings":
        # Resuming must distinguish an omitted setting from one that was set to its default.
        settings = super().__new__(cls)
        vars(settings)["_given_names"] = frozenset(arguments)
        return settings

    def __post_init__(self) -> None:
        validate_settings(self)
        self.get_env_options()

    def get_env_options(self) -> dict[str, Any]:
        """Returns the keyword arguments of `envs.make`."""
        options: dict[str, Any] = {"drift_speed": self.drift_speed, "drift": self.drift}
        if self.episode_steps is not None:
            options["max_episode_steps"] = self.episode_steps
        if fault := get_fault_arguments(self):
            options["fault"] = fault
        return options

    @classmethod
    def from_run(cls, run_directory: str | PathLike, env: Any = None) -> "Settings":
        """Returns the settings of the run in `run_directory`. `env` overrides its environment."""
        out = Path(run_directory)
        read_agent_settings(out)
        return (cls(out=out) if env is None else cls(out=out, env=env)).filled()

    def filled(self) -> "Settings":
        """Returns a copy with a value for each omitted setting.

        Values come from the run in `out`, or else from the run in `init`, or else from the defaults for
        `size` and `env`.
        """
        settings = replace(self, **read_inherited_settings(self, vars(self)["_given_names"]))
        validate_combinations(settings)
        defaults = get_defaults(settings.size, settings.env_name)
        missing = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
        if settings.agent != "sac-context":
            del missing["context"]
        if self.out is not None:
            return replace(settings, **missing, out=Path(self.out))
        out = get_default_directory(settings, include_context=self.context is not None)
        if "context" in missing and (out / SETTINGS_FILE).exists():
            missing["context"] = read_settings(out).get("context")  # Release 0.1 had another default.
        return replace(settings, **missing, out=out)

    @property
    def env_name(self) -> str:
        """The value of `env` in `settings.json`."""
        return format_value(self.env)
