"""Resuming, progress reporting, SIGINT handling and file output for a training loop."""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from omegabuffer import TimeWeightedReplayBuffer
from omegabuffer.agents.agent import Agent
from omegabuffer.agents.checkpoints import read_checkpoint, translate_load_errors
from omegabuffer.agents.policy import build_policy_state
from omegabuffer.agents.recording import disable_recording
from omegabuffer.agents.replay import Replay
from omegabuffer.agents.sac import SAC
from omegabuffer.agents.settings import Settings
from omegabuffer.agents.trainer import Episode, get_start_step
from omegabuffer.agents.units import Units
from omegabuffer.runs.directory import CHECKPOINT_FILE, EPISODES_FILE, POLICY_FILE, RunDirectory

# These may differ when a run resumes, as may `RUNTIME_SETTINGS`.
MUTABLE_SETTINGS = ("steps", "eval_episodes", "eval_every")


class RunLog:
    """Maintains the run directory for a training loop. Created by `open_run`.

    Attributes:
        episodes: The rows of `episodes.csv`, including those loaded on resume.
    """

    def __init__(self, settings: Settings, agent: Agent, replay: Replay, units: Units) -> None:
        self.episodes: list[Episode] = []
        self._settings, self._agent, self._replay, self._units = settings, agent, replay, units
        self._directory = RunDirectory(settings.out, settings, mutable_names=MUTABLE_SETTINGS)
        self._interrupted = threading.Event()
        self._summary_writer = None

    @property
    def step(self) -> int:
        """The total step count of the logged episodes."""
        return get_start_step(self.episodes, len(self.episodes))

    @property
    def finished(self) -> bool:
        """Whether the run has reached `settings.steps`, or received SIGINT."""
        return self.step >= self._settings.steps or self._interrupted.is_set()

    def add_episode(self, episode: Episode) -> None:
        """Logs `episode`, replacing any rows from its index on, and saves a checkpoint if one is due."""
        columns = {name: episode[name] for name in ("episode", "step", "return")}
        episode = columns | self._replay.get_diagnostics() | episode
        self.episodes[int(episode["episode"]) :] = [episode]
        self._progress_bar.set_postfix({"return": episode["return"]}, refresh=False)
        self._progress_bar.update(min(self.step, self._settings.steps) - self._progress_bar.n)
        if self._summary_writer is not None:
            for name in episode.keys() - {"episode", "step"}:
                self._summary_writer.add_scalar(name, episode[name], self.step)
        if 0 < self._settings.checkpoint_seconds <= time.monotonic() - self._saved_at:
            self._save_files()

    def _start_run(self, stack: ExitStack) -> None:
        settings = self._settings
        stack.enter_context(self._directory.locked())
        self._units.to_dict()  # Fail before training if the spaces cannot be serialised.
        if (settings.out / CHECKPOINT_FILE).exists():
            self._load_checkpoint()
        elif self._directory.saved_settings.get("steps", 0) > settings.steps:
            raise ValueError(
                f"{settings.out} contains a longer run with no checkpoint; choose another directory"
            )
        if settings.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._summary_writer = stack.enter_context(
                SummaryWriter(str(settings.out), purge_step=self.step + 1)
            )
        stack.enter_context(_defer_interrupt(self._interrupted))
        name = f"{settings.env_name}, {settings.agent}, {settings.replay} replay, seed {settings.seed}"
        progress_bar = tqdm(
            desc=name, total=settings.steps, initial=self.step, unit="step", disable=not settings.progress
        )
        self._progress_bar = stack.enter_context(progress_bar)
        self._saved_at = time.monotonic()

    def _load_checkpoint(self) -> None:
        state, agent_class = read_checkpoint(self._settings), type(self._agent).__name__
        if state.get("agent_class", agent_class) != agent_class:
            raise ValueError(
                f"{self._settings.out} contains a run of {state['agent_class']}, not {agent_class}"
            )
        with translate_load_errors(self._settings.out / CHECKPOINT_FILE):
            self._units.load_observation_scale(Units.from_dict(state["units"]))
            self.episodes += state["episodes"]
            self._agent.load_state_dict(state["agent"])
            self._replay.load_state_dict(state["replay"])

    def _save_files(self) -> None:
        directory, settings = self._directory, self._settings
        agent, units = self._agent.state_dict(), self._units.to_dict()
        directory.write_settings()
        if settings.checkpoint_seconds:
            state = {
                "episodes": self.episodes,
                "agent": agent,
                "agent_class": type(self._agent).__name__,
                "replay": self._replay.state_dict(),
                "units": units,
            }
            directory.write_tensors(CHECKPOINT_FILE, state)
        if isinstance(self._agent, SAC):
            directory.write_tensors(POLICY_FILE, build_policy_state(agent, units, settings))
        directory.write_rows(EPISODES_FILE, self.episodes)
        self._saved_at = time.monotonic()

    def _write_final_files(self) -> None:
        settings, buffer = self._settings, self._replay.buffer
        self._save_files()
        if isinstance(buffer, TimeWeightedReplayBuffer):
            times, matrix = buffer.resemblance()
            resemblance = {"resemblance_times": times.tolist(), "resemblance": matrix.tolist()}
            self._directory.write_json("buffer.json", buffer.diagnostics() | resemblance)
        if settings.plot:
            from omegabuffer.report.figures import draw_curves, save_figure
            from omegabuffer.runs.statistics import get_return_curve

            curves = {settings.env_name: {settings.replay: [get_return_curve(self.episodes)]}}
            save_figure(draw_curves(curves), settings.out / "curve.png")


@contextmanager
def open_run(settings: Settings, agent: Agent, replay: Replay, units: Units) -> Iterator[RunLog]:
    """Locks `settings.out`, resumes the agent and the replay from it, and writes the run's files at the end.

    In the context, `settings.threads` and `settings.eager` apply. The first SIGINT only sets
    `RunLog.finished`, and KeyboardInterrupt is raised once the files are written.
    """
    log = RunLog(settings, agent, replay, units)
    with ExitStack() as stack:
        stack.enter_context(configure_cpu_math(settings.threads))
        if settings.eager:
            stack.enter_context(disable_recording())
        torchrl_logger = logging.getLogger("torchrl")  # Its INFO messages would corrupt the progress bar.
        stack.callback(torchrl_logger.setLevel, torchrl_logger.level)
        torchrl_logger.setLevel(logging.WARNING)
        log._start_run(stack)
        yield log
        if log.episodes:
            log._write_final_files()
    if log._interrupted.is_set():
        raise KeyboardInterrupt


@contextmanager
def configure_cpu_math(threads: int) -> Iterator[None]:
    """Limits the thread pools to `threads`, and flushes denormals to zero.

    Thread contention slows small matrix products, and Adam's moments decay into slow denormal values.
    """
    previous_threads = torch.get_num_threads()
    was_flushing = not torch.tensor(1e-40).mul(1).item()
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    try:
        with threadpool_limits(threads, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(previous_threads)
        torch.set_flush_denormal(was_flushing)


@contextmanager
def _defer_interrupt(requested: threading.Event) -> Iterator[None]:
    """Sets `requested` on the first SIGINT, so the run stops between episodes. A second is not deferred."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle_interrupt(signal_number: int, frame: object) -> None:
        requested.set()
        signal.signal(signal.SIGINT, previous_handler)

    previous_handler = signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
