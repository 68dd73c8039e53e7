"""The replay buffer for Stable-Baselines3, sb3-contrib and SBX."""

import gc
import inspect
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from omegabuffer.core.history import Ints
from omegabuffer.estimators import Estimator
from omegabuffer.sb3.base import WeightedBufferBase, gather_rows

_HINDSIGHT_ARGUMENTS = {"env", "n_sampled_goal", "goal_selection_strategy", "copy_info_dict"}
_HINDSIGHT_ERROR = "Hindsight replay needs omegabuffer.sb3.TimeWeightedHerReplayBuffer. Use that class."


class TimeWeightedReplayBuffer(WeightedBufferBase):
    """A `replay_buffer_class` that samples each row in proportion to its weight ω.

    It stores rows as the stock buffer does, Dict observations too. The estimator reads those same arrays, so
    under `VecNormalize` it reads the raw values. Arguments after `optimize_memory_usage` go in
    `replay_buffer_kwargs`.

    Args:
        n_steps: The length of n-step returns. By default, the algorithm's.
        gamma: Their discount. By default, the algorithm's.
        estimator: Defaults to `PredictiveEstimator()`. The buffer trains a deep copy.

    Example:
        >>> from stable_baselines3 import SAC
        >>> model = SAC("MlpPolicy", "Pendulum-v1", replay_buffer_class=TimeWeightedReplayBuffer)
        >>> model.learn(100).replay_buffer.omega().shape
        (100, 1)
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int | None = None,
        gamma: float | None = None,
        estimator: Estimator | None = None,
        **extra_kwargs: Any,
    ) -> None:
        if extra_kwargs.keys() & _HINDSIGHT_ARGUMENTS:
            raise ValueError(_HINDSIGHT_ERROR)
        if extra_kwargs:
            raise TypeError(f"TimeWeightedReplayBuffer takes no argument {', '.join(extra_kwargs)}.")
        if optimize_memory_usage and isinstance(observation_space, spaces.Dict):
            raise ValueError("optimize_memory_usage cannot be combined with Dict observations.")
        stock: Any = _get_stock_class(observation_space)
        layout = buffer_size, observation_space, action_space, device, n_envs
        stock.__init__(self, *layout, optimize_memory_usage, handle_timeout_termination)
        algorithm = _find_calling_algorithm()
        self._set_return_options(
            getattr(algorithm, "n_steps", 1) if n_steps is None else n_steps,
            getattr(algorithm, "gamma", 0.99) if gamma is None else gamma,
        )
        self._init_reweighter(estimator)

    @classmethod
    def from_buffer(
        cls,
        stock: ReplayBuffer,
        estimator: Estimator | None = None,
        *,
        n_steps: int | None = None,
        gamma: float | None = None,
    ) -> "TimeWeightedReplayBuffer":
        """Returns a buffer that shares the arrays of `stock`, and trains the estimator on its rows.

        `n_steps` and `gamma` default to those of the model whose `replay_buffer` is `stock`, if it uses
        n-step returns, and otherwise to those of `stock`.
        """
        if isinstance(stock, HerReplayBuffer):
            raise ValueError(_HINDSIGHT_ERROR)
        if not isinstance(stock, ReplayBuffer):
            raise TypeError(f"stock must be a Stable-Baselines3 ReplayBuffer, not {type(stock).__name__}.")
        buffer = cls.__new__(cls)
        vars(buffer).update(vars(stock))
        model = _find_owning_algorithm(stock)
        options: dict[str, Any] = {"n_steps": 1, "gamma": 0.99} | vars(stock)
        if model is not None:
            model_options = {"n_steps": model.n_steps, "gamma": model.gamma} | model.replay_buffer_kwargs
            options = model_options if model_options["n_steps"] > 1 else options
        n_steps = options["n_steps"] if n_steps is None else n_steps
        buffer._set_return_options(n_steps, options["gamma"] if gamma is None else gamma)
        buffer._init_reweighter(estimator)
        return buffer

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Returns rows sampled in proportion to ω, with the stock buffer's layout and normalization."""
        return self._build_samples(*np.divmod(self._sample_slots(batch_size), self.n_envs), env)

    def _store_step(self, *step: Any) -> None:
        _get_stock_class(self.observation_space).add(self, *step)

    def _set_return_options(self, n_steps: int, gamma: float) -> None:
        if n_steps < 1:
            raise ValueError(f"n_steps must be 1 or more, not {n_steps}.")
        if self.optimize_memory_usage and n_steps > 1:
            raise ValueError(f"optimize_memory_usage cannot be combined with n_steps={n_steps}.")
        self.n_steps, self.gamma = n_steps, gamma

    def _build_samples(self, steps: Ints, envs: Ints, env: VecNormalize | None) -> Any:
        """Replaces the stock `_get_samples`, which ignores `envs` and samples environment indices itself."""
        last_steps, discounts = steps, None
        if self.n_steps == 1:
            rewards = self._normalize_reward(self.rewards[steps, envs, None], env)
        else:
            last_steps, rewards, discounts = self._compute_n_step_returns(steps, envs, env)
        samples_class = (
            DictReplayBufferSamples
            if isinstance(self.observation_space, spaces.Dict)
            else ReplayBufferSamples
        )
        return samples_class(
            observations=self._convert_to_tensors(
                self._normalize_obs(gather_rows(self.observations, steps, envs), env)
            ),
            actions=self._convert_to_tensors(self.actions[steps, envs]),
            next_observations=self._convert_to_tensors(
                self._normalize_obs(self._get_next_observations(last_steps, envs), env)
            ),
            dones=self._convert_to_tensors(self._get_terminated(last_steps, envs)[:, None]),
            rewards=self._convert_to_tensors(rewards),
            discounts=None if discounts is None else self._convert_to_tensors(discounts),
        )

    def _compute_n_step_returns(
        self, steps: Ints, envs: Ints, env: VecNormalize | None
    ) -> tuple[Ints, Any, Any]:
        """Returns each return's last step, its discounted rewards, and its bootstrap discount."""
        window = (steps[:, None] + np.arange(self.n_steps)) % self.buffer_size
        newest_step = (self.pos - 1) % self.buffer_size
        is_last = (self.dones[window, envs[:, None]] > 0) | (window == newest_step)
        is_included = is_last.cumsum(1) - is_last == 0
        powers = self.gamma ** np.arange(self.n_steps + 1, dtype=np.float32)
        rewards = self._normalize_reward(self.rewards[window, envs[:, None]], env) * powers[:-1] * is_included
        lengths = is_included.sum(1)
        return (steps + lengths - 1) % self.buffer_size, rewards.sum(1, keepdims=True), powers[lengths, None]

    def _convert_to_tensors(self, values: Any) -> Any:
        if isinstance(values, dict):
            return {key: self._convert_to_tensors(value) for key, value in values.items()}
        return self.to_torch(values, copy=False)


def _get_stock_class(observation_space: spaces.Space) -> type[ReplayBuffer]:
    return DictReplayBuffer if isinstance(observation_space, spaces.Dict) else ReplayBuffer


def _find_calling_algorithm() -> OffPolicyAlgorithm | None:
    """Returns the algorithm whose `_setup_model` is on the call stack, or None.

    An algorithm passes `n_steps` only to its own buffer, so any other would fall back to one-step returns.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "_setup_model" and isinstance(
            frame.f_locals.get("self"), OffPolicyAlgorithm
        ):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def _find_owning_algorithm(buffer: ReplayBuffer) -> OffPolicyAlgorithm | None:
    """Returns the algorithm whose `replay_buffer` is `buffer`, or None. A buffer has no reference to it."""
    # `isinstance` would evaluate the `__class__` of every proxy object in the process.
    algorithms = (item for item in gc.get_objects() if OffPolicyAlgorithm in type(item).__mro__)
    return next((item for item in algorithms if getattr(item, "replay_buffer", None) is buffer), None)
