"""Sudden faults in any Gymnasium task."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from omegabuffer.agents.envs.faults import WHOLE_REWARD, Fault, parse_schedule, validate_step_count
from omegabuffer.agents.envs.physics import PhysicsPatch, validate_physics
from omegabuffer.agents.envs.schedule import StepClock, forward_option
from omegabuffer.agents.envs.task_info import append_task


class FaultWrapper(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Applies a fault, or a schedule of faults, from the first `reset` after a number of steps.

    `info["task"]` gains one entry for each distinct fault, which is 1 while that fault is active.

    Args:
        env: Any Gymnasium environment.
        step: The number of steps before a permanent fault.
        schedule: Replaces `step` and `parameters`. Each entry is a dictionary of them, and replaces the
            previous entry's fault. An entry with only a "step" removes the fault.
        **parameters: Any of the following.
            gains: {action index: factor}; 0 disables a motor and -1 reverses it. The result is clipped.
            swaps: {action index: action index} for commands that are exchanged, before the gains.
            delay: The number of steps by which actions are delayed. An episode starts with zero actions.
            sensor_offsets: {observation index: offset}.
            reverse_reward: "all" negates the reward. The name of a term in the step's `info`, such as
                "reward_forward", negates only that term.
            target_speed: Replaces the term "reward_forward" with -|info["x_velocity"] - target_speed|.
            payload: {MuJoCo body: kilograms added at its centre of mass}, by name or index.
            friction: A factor for every contact's friction.
            gravity: A factor for gravity.
            wind: A force along x on every body, in newtons.
            joint_ranges: {MuJoCo joint: factor for both of its limits}, by name or index.

    Example:
        >>> env = FaultWrapper(gym.make("Pendulum-v1"), step=1000, gains={0: -1})
        >>> env.reset()[1]["task"], env.reset(options={"step": 1000})[1]["task"]
        (array([0.], dtype=float32), array([1.], dtype=float32))
    """

    def __init__(
        self,
        env: gym.Env,
        step: int | None = None,
        *,
        schedule: Sequence[Mapping[str, Any]] | None = None,
        **parameters: Any,
    ) -> None:
        if (step is None) == (schedule is None) or (schedule is not None and parameters):
            raise ValueError("FaultWrapper requires either step and a fault's parameters, or only schedule")
        entries = parse_schedule([{"step": step, **parameters}] if schedule is None else schedule)
        # Plain Python values keep `spec.to_json()` working.
        plain_schedule = [{"step": start, **fault.to_dict()} for start, fault in entries]
        gym.utils.RecordConstructorArgs.__init__(self, schedule=plain_schedule)
        super().__init__(env)
        self.clock = StepClock()
        self._set_schedule(entries)

    def _set_schedule(self, entries: list[tuple[int, Fault]]) -> None:
        self._start_steps = [start for start, _ in entries]
        self._faults = [Fault(), *(fault for _, fault in entries)]
        self._distinct_faults: list[Fault] = []
        for fault in self._faults:
            _validate_spaces(fault, self.env)
            validate_physics(fault, self.env)
            if fault.to_dict() and fault not in self._distinct_faults:
                self._distinct_faults.append(fault)
        self._patch: PhysicsPatch | None = None
        self._activate_fault(self._faults[0])
        if any(fault.sensor_offsets for fault in self._faults):
            space: Any = self.env.observation_space
            offsets = np.array([_build_vector(fault.sensor_offsets, 0, space) for fault in self._faults])
            low, high = space.low + offsets.min(0), space.high + offsets.max(0)
            self.observation_space = gym.spaces.Box(low, high, dtype=space.dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Migrates a pickle from before fault schedules, which has one fault's arguments as attributes."""
        vars(self).update(state)
        if "_faults" not in state:
            self.clock = StepClock(state["_steps"])
            self._set_schedule(parse_schedule([self._saved_kwargs]))
            self._activate_fault(self._faults[state["broken"]])

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Starts an episode. `options["step"]` sets the step count, which `seed` does not affect."""
        if options and "step" in options:
            self.clock.step_count = validate_step_count("step", options["step"])
        fault = self._faults[bisect_right(self._start_steps, self.clock.step_count)]
        if self._patch is not None:
            self._patch.revert()
        observation, info = self.env.reset(seed=seed, options=forward_option(self.env, options, "step"))
        # Recomputing at every reset makes an episode independent of earlier faults, as exact resuming needs.
        has_payload = any(other.payload for other in self._distinct_faults)
        self._patch = PhysicsPatch(fault, self.env.unwrapped, updates_constants=has_payload)
        self._activate_fault(fault)
        task = [other == fault for other in self._distinct_faults]
        return self._add_sensor_offsets(observation), append_task(info, task)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Applies `action` through the active fault."""
        observation, reward, terminated, truncated, info = self.env.step(self._transform_action(action))
        self.clock.step_count += 1
        if self._steps_since_reset == 0:
            for fault in self._distinct_faults:  # A misspelt reward term must fail before its fault starts.
                _transform_reward(fault, reward, info)
        self._steps_since_reset += 1
        reward = _transform_reward(self._fault, reward, info)
        return self._add_sensor_offsets(observation), reward, terminated, truncated, info

    def _activate_fault(self, fault: Fault) -> None:
        action_space: Any = self.env.action_space
        self._fault, self._steps_since_reset = fault, 0
        self._gains = self._offsets = None
        if fault.gains or fault.swaps or fault.delay:
            self._gains = _build_vector(fault.gains, 1, action_space)
            sources = fault.swaps | {second: first for first, second in fault.swaps.items()}
            self._source_indices = np.array([sources.get(index, index) for index in range(len(self._gains))])
            self._pending_actions: deque[np.ndarray] = deque()
        if fault.sensor_offsets:
            self._offsets = _build_vector(fault.sensor_offsets, 0, self.env.observation_space)

    def _transform_action(self, action: Any) -> Any:
        if self._gains is None:
            return action
        self._pending_actions.append(np.array(action))
        is_due = len(self._pending_actions) > self._fault.delay
        command = self._pending_actions.popleft() if is_due else np.zeros_like(self._gains)
        space: Any = self.action_space
        return np.clip(self._gains * command[self._source_indices], space.low, space.high)

    def _add_sensor_offsets(self, observation: Any) -> Any:
        return observation if self._offsets is None else observation + self._offsets


def _transform_reward(fault: Fault, reward: SupportsFloat, info: dict[str, Any]) -> SupportsFloat:
    if fault.target_speed is not None:
        if not {"x_velocity", "reward_forward"} <= info.keys():
            raise ValueError(f"target_speed requires x_velocity and reward_forward in info, got {list(info)}")
        speed_reward = -abs(info["x_velocity"] - fault.target_speed)
        reward = float(reward) - info["reward_forward"] + speed_reward
        info = info | {"reward_forward": speed_reward}
    if fault.reverse_reward is None:
        return reward
    terms = info | {WHOLE_REWARD: reward}
    if fault.reverse_reward not in terms:
        known = ", ".join([WHOLE_REWARD, *(name for name in info if "reward" in name)])
        raise ValueError(f"the reward has no term {fault.reverse_reward!r} to reverse; it has {known}")
    return _convert_to_float(reward) - 2 * _convert_to_float(terms[fault.reverse_reward])


def _convert_to_float(value: Any) -> float:
    return float(np.asarray(value).item())


def _validate_spaces(fault: Fault, env: gym.Env) -> None:
    swapped = [*fault.swaps, *fault.swaps.values()]
    if len(set(swapped)) < len(swapped):
        raise ValueError(f"swaps must name each motor at most once, got {fault.swaps}")
    if fault.gains or fault.swaps or fault.delay:
        _validate_indices([*fault.gains, *swapped], env.action_space, "motor", "actions")
    if fault.sensor_offsets:
        _validate_indices(fault.sensor_offsets, env.observation_space, "sensor", "observations")


def _validate_indices(indices: Iterable[int], space: gym.Space, element_name: str, space_name: str) -> None:
    if not (isinstance(space, gym.spaces.Box) and len(space.shape) == 1 and space.dtype.kind == "f"):
        raise ValueError(f"a {element_name} fault requires a vector of continuous {space_name}, got {space}")
    for index in indices:
        if index not in range(space.shape[0]):
            raise ValueError(
                f"there is no {element_name} {index!r}: the {element_name}s are 0 to {space.shape[0] - 1}"
            )


def _build_vector(values: Mapping[int, float], default: float, space: Any) -> np.ndarray:
    return np.array([values.get(index, default) for index in range(space.shape[0])], space.dtype)
