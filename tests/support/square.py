"""A point in a square whose dynamics and reward can change, with a `Reweighter` on its rows."""

import numpy as np

from omegabuffer import Reweighter, Transitions
from omegabuffer.estimators import PredictiveEstimator

EPISODE_STEPS = 50


class SquareStream:
    def __init__(self, capacity=8000, observe=lambda state: state, **options):
        self.rng, self.observe, self.capacity, self.row_count = np.random.default_rng(0), observe, capacity, 0
        self.state, self.action, self.next_state = np.zeros((3, capacity, 2))
        self.reward, self.terminated = np.zeros(capacity), np.zeros(capacity, bool)
        self.weights = Reweighter(capacity, self.read, estimator=PredictiveEstimator(**options), seed=0)

    def read(self, slots):
        state, next_state = self.observe(self.state[slots]), self.observe(self.next_state[slots])
        return Transitions(state, self.action[slots], self.reward[slots], next_state, self.terminated[slots])

    def write_rows(
        self,
        count,
        *,
        gain=1,
        offset=0,
        reward_sign=1,
        wall=np.inf,
        policy=None,
        corrupt=None,
        write_size=EPISODE_STEPS,
        num_envs=1,
    ):
        """`gain` multiplies the action, and may be a function of (state, row index)."""
        for _ in range(count // write_size):
            indices = self.row_count + np.arange(write_size)
            slots = indices % self.capacity
            state, action = self.rng.uniform(-1, 1, (2, write_size, 2))
            action = action if policy is None else policy(state) + 0.3 * action
            move = 0.15 * action * (gain(state, indices) if callable(gain) else gain) + offset
            next_state = state + move + self.rng.normal(0, 0.01, state.shape)
            self.reward[slots], self.terminated[slots] = (
                reward_sign * next_state[:, 0],
                next_state[:, 1] > wall,
            )
            if corrupt:
                corrupt(state, next_state)
            self.state[slots], self.action[slots], self.next_state[slots] = state, action, next_state
            self.weights.add(slots, episode=indices // EPISODE_STEPS, num_envs=num_envs)
            self.row_count += write_size
        return self

    @property
    def omega(self):
        return self.weights.omega(np.arange(min(self.row_count, self.capacity)))

    @property
    def changes(self):
        return self.weights.diagnostics()["changes"]

    def get_weight_fraction(self, index):
        return self.omega[index].sum() / self.omega.sum()


def compute_effective_fraction(weights):
    return weights.sum() ** 2 / np.square(weights).sum() / len(weights)
