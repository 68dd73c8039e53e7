"""Hindsight experience replay that samples rows by ω."""

from typing import Any

import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from omegabuffer.core.history import Ints
from omegabuffer.estimators import Estimator
from omegabuffer.sb3.base import WeightedBufferBase

_CANDIDATES_PER_SAMPLE = 2


class TimeWeightedHerReplayBuffer(WeightedBufferBase, HerReplayBuffer):
    """A `HerReplayBuffer` that samples the rows of finished episodes in proportion to ω.

    It relabels goals with the stock class's code, in the sampled batch, so the estimator reads only the
    stored rows.

    Args:
        *args: As for `HerReplayBuffer`.
        estimator: Defaults to `PredictiveEstimator()`. The buffer trains a deep copy.
        **kwargs: As for `HerReplayBuffer`.
    """

    def __init__(self, *args: Any, estimator: Estimator | None = None, **kwargs: Any) -> None:
        HerReplayBuffer.__init__(self, *args, **kwargs)
        self._init_reweighter(estimator)

    @classmethod
    def from_buffer(
        cls, stock: HerReplayBuffer, estimator: Estimator | None = None
    ) -> "TimeWeightedHerReplayBuffer":
        """Returns a buffer that shares the arrays of `stock`, and trains the estimator on its rows."""
        if not isinstance(stock, HerReplayBuffer):
            raise TypeError(f"stock must be a HerReplayBuffer, not {type(stock).__name__}.")
        buffer = cls.__new__(cls)
        vars(buffer).update(vars(stock))
        buffer._init_reweighter(estimator)
        return buffer

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Returns stored transitions followed by relabelled ones, as the stock buffer does."""
        steps, envs = np.divmod(self._sample_finished_slots(batch_size), self.n_envs)
        split = int(self.her_ratio * batch_size)
        real = self._get_real_samples(steps[split:], envs[split:], env)
        virtual = self._get_virtual_samples(steps[:split], envs[:split], env)
        return DictReplayBufferSamples(*map(_concatenate_fields, real, virtual))

    def __getstate__(self) -> dict[str, Any]:
        # As in the stock class, `load_replay_buffer` sets the environment again.
        return super().__getstate__() | {"env": None}

    def _store_step(self, *step: Any) -> None:
        HerReplayBuffer.add(self, *step)

    def _sample_finished_slots(self, count: int) -> Ints:
        """Only an episode that is finished, and not partly overwritten, can be relabelled."""
        lengths = self.ep_length.reshape(-1)
        if self.size():
            slots = self._sample_slots(_CANDIDATES_PER_SAMPLE * count)
            if len(slots := slots[lengths[slots] > 0]) >= count:
                return slots[:count]
        # Rejection failed because most of the weight is on unfinished episodes.
        if not len(slots := np.flatnonzero(lengths[: self.size() * self.n_envs])):
            raise RuntimeError(
                "Cannot sample before the end of the first episode. Set learning_starts above the maximum "
                "episode length."
            )
        omega = self._reweighter.omega(slots)
        return np.random.choice(slots, count, p=omega / omega.sum())


def _concatenate_fields(first: Any, second: Any) -> Any:
    if isinstance(first, dict):
        return {key: torch.cat([value, second[key]]) for key, value in first.items()}
    return None if first is None else torch.cat([first, second])
