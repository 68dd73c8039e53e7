"""Keeps a `Reweighter` in sync with the arrays of a Stable-Baselines3 replay buffer."""

import copy
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from omegabuffer.core import Transitions
from omegabuffer.core.history import Ints
from omegabuffer.core.versions import deserialize_state, serialize_state
from omegabuffer.estimators import Estimator
from omegabuffer.interrupts import DeferredSignals
from omegabuffer.reweighter import Reweighter
from omegabuffer.weights import Floats


class WeightedBufferBase(ReplayBuffer):
    """The part that the plain and the hindsight buffer share.

    The arrays, `pos` and `full` define the stored rows, so users may assign to them as in a stock buffer. A
    slot is `step * n_envs + env_index`.
    """

    estimator: Estimator
    _reweighter: Reweighter
    _pending_step_count: int
    _episode_count: int
    # `pos` and `full` as of the last poll.
    _cursor: tuple[int, bool]

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Stores one step of each environment. Ctrl-C takes effect after the write is complete."""
        with DeferredSignals():
            self._poll_cursor()
            self._store_step(obs, next_obs, action, reward, done, infos)
            self._pending_step_count += 1
            self._cursor = self.pos, self.full
            if self._pending_step_count * self.n_envs >= self._reweighter.rows_per_add:
                self._flush_writes()

    def reset(self) -> None:
        """Removes all rows and resets the estimator."""
        with DeferredSignals():
            super().reset()
            self._clear_index()

    def omega(self) -> Floats:
        """Returns the current ω of the stored rows, with the shape [steps, n_envs]."""
        return self._flush_writes().omega(np.arange(self.size() * self.n_envs).reshape(-1, self.n_envs))

    def diagnostics(self) -> dict[str, Any]:
        """Returns `Reweighter.diagnostics()` for the stored rows."""
        return self._flush_writes().diagnostics()

    def resemblance(self, size: int = 200) -> tuple[Floats, Floats]:
        """Returns up to `size` stored episodes, and their pairwise similarity in [0, 1]."""
        return self._flush_writes().resemblance(size)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reweighter": serialize_state(self._reweighter.state_dict())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = deserialize_state(state["_reweighter"])
        if "_new_steps" in state:  # Format version 2.
            state["_pending_step_count"] = state.pop("_new_steps")
            state["_episode_count"] = state.pop("_episodes")
            state["_cursor"] = state["pos"], state["full"]
        vars(self).update(state)
        capacity = self.buffer_size * self.n_envs
        self._reweighter = Reweighter(capacity, self._read_transitions, estimator=self.estimator)
        self._reweighter.load_state_dict(saved)

    def _store_step(self, *step: Any) -> None:
        """Calls the stock class's `add`."""
        raise NotImplementedError

    def _init_reweighter(self, estimator: Estimator | None) -> None:
        # The algorithm saves and reuses its replay_buffer_kwargs, so their estimator must stay untrained.
        # Its `seed` argument seeds NumPy's global generator.
        estimator, seed = copy.deepcopy(estimator), np.random.randint(2**31 - 1)
        capacity = self.buffer_size * self.n_envs
        self._reweighter = Reweighter(capacity, self._read_transitions, estimator=estimator, seed=seed)
        self.estimator = self._reweighter.estimator
        self._clear_index()

    def _sample_slots(self, count: int) -> Ints:
        """Samples by ω from NumPy's global generator, as the stock buffer does."""
        return self._flush_writes().draw(count, np.random.random)[0]

    def _clear_index(self) -> None:
        """Empties the index, so that the next poll finds all stored rows."""
        self._reweighter.reset()
        self._pending_step_count, self._episode_count, self._cursor = 0, 0, (0, False)

    def _poll_cursor(self) -> None:
        """Accounts for rows that were added or dropped by assigning to `pos` or `full`."""
        if (self.pos, self.full) == self._cursor:
            return
        (previous_pos, was_full), size = self._cursor, self.size()
        step_count = self.pos - previous_pos
        if self.full and (step_count < 0 or not was_full):
            step_count += self.buffer_size
        dropped_steps = np.arange(size, self.buffer_size if was_full else previous_pos)
        if len(dropped_steps):
            self._reweighter.remove(self._get_slots(dropped_steps))
        self._pending_step_count = max(self._pending_step_count + step_count, 0)
        self._cursor = self.pos, self.full
        if not size:
            self._clear_index()

    def _flush_writes(self) -> Reweighter:
        """Adds the steps stored since the last call to the reweighter, and returns it."""
        if self._pending_step_count or (self.pos, self.full) != self._cursor:
            with DeferredSignals():
                try:
                    self._poll_cursor()
                    self._index_pending_steps()
                except BaseException:
                    # The core may be half updated, so it is rebuilt from the arrays at the next flush.
                    self._clear_index()
                    raise
        return self._reweighter

    def _index_pending_steps(self) -> None:
        usable_step_count = self.size()
        if self.optimize_memory_usage and self.full:
            # The newest step's next observation has overwritten the oldest step's observation.
            self._reweighter.remove(self._get_slots(np.array([self.pos])))
            usable_step_count -= 1
        steps = np.arange(self.pos - min(self._pending_step_count, usable_step_count), self.pos)
        steps %= self.buffer_size
        done_counts = self.dones[steps].sum(1, dtype=np.int64)
        episodes = self._episode_count + done_counts.cumsum() - done_counts
        self._pending_step_count, self._episode_count = 0, self._episode_count + int(done_counts.sum())
        self._reweighter.add(
            self._get_slots(steps), episode=episodes.repeat(self.n_envs), num_envs=self.n_envs
        )

    def _get_slots(self, steps: Ints) -> Ints:
        """Returns the slots step by step, and within a step from environment 0 to n - 1."""
        return (steps[:, None] * self.n_envs + np.arange(self.n_envs)).ravel()

    def _read_transitions(self, slots: Ints) -> Transitions:
        steps, envs = np.divmod(slots, self.n_envs)
        observation = gather_rows(self.observations, steps, envs)
        next_observation = self._get_next_observations(steps, envs)
        if self.optimize_memory_usage:
            # The next episode's first observation has overwritten this episode's last.
            done = self.dones[steps, envs] > 0
            next_observation[done] = observation[done]
        action, reward = self.actions[steps, envs], self.rewards[steps, envs]
        return Transitions(observation, action, reward, next_observation, self._get_terminated(steps, envs))

    def _get_next_observations(self, steps: Ints, envs: Ints) -> Any:
        if self.optimize_memory_usage:
            return self.observations[(steps + 1) % self.buffer_size, envs]
        return gather_rows(self.next_observations, steps, envs)

    def _get_terminated(self, steps: Ints, envs: Ints) -> np.ndarray:
        return self.dones[steps, envs] * (1 - self.timeouts[steps, envs])


def gather_rows(columns: Any, steps: Ints, envs: Ints) -> Any:
    """Indexes an array of shape [steps, n_envs, ...], or a dict of such arrays."""
    if isinstance(columns, dict):
        return {key: column[steps, envs] for key, column in columns.items()}
    return columns[steps, envs]
