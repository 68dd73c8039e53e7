"""A point in a square: three drifting tasks that an agent learns in seconds."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omegabuffer.agents.envs.base import DriftingEnv, Vector
from omegabuffer.agents.envs.schedule import compute_phase, get_task_index, validate_period

TASKS = ("rotate", "switch", "goal")
STEP_SIZE = 0.15
NOISE_STD = 0.01
GOAL_RADIUS = 0.6
SWITCH_ANGLES = (0.0, 2.1, 4.2)
IMAGE_SIZE = 256


class PointMassEnv(DriftingEnv):
    """Move a point in [-1, 1]² to a goal while a hidden angle θ changes between episodes.

    The reward is minus the distance to the goal. `info["task"]` is (cos θ, sin θ).

    Args:
        task: In "rotate" the action is rotated by θ, which increases at a constant rate. In "switch" θ
            cycles through three angles. In "goal" the goal is rotated by θ, and the action is not.
        period: Episodes for a full circle or, in "switch", for each angle.
        drift_speed: Multiplies the episode index; 0 stops the drift.
        render_mode: None or "rgb_array".
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    episode_steps = 25

    def __init__(
        self,
        *,
        task: str = "rotate",
        period: float = 160,
        drift_speed: float = 1.0,
        render_mode: str | None = None,
    ) -> None:
        if task not in TASKS:
            raise ValueError(f"task must be one of {', '.join(TASKS)}, not {task!r}")
        super().__init__(
            action_size=2,
            observation_scale=(1, 1),
            observation_bound=1,
            drift_speed=drift_speed,
            render_mode=render_mode,
        )
        self.task = task
        self.period = validate_period(period)
        # Points and rotations in the plane are complex numbers.
        self._position = self._goal = 0j
        self._turn = 1 + 0j
        self._noise: list[complex] = []

    def _start_episode(self, time: float) -> tuple[float, float]:
        if self.task == "switch":
            angle = SWITCH_ANGLES[get_task_index(time, self.period, len(SWITCH_ANGLES))]
        else:
            angle = compute_phase(time, self.period)
        direction = complex(math.cos(angle), math.sin(angle))
        if self.task == "goal":
            self._goal = GOAL_RADIUS * direction
        else:
            self._turn = direction
        self._position = complex(*self.np_random.uniform(-1, 1, 2))
        self._noise = []
        return direction.real, direction.imag

    def _apply_action(self, action: list[float]) -> tuple[float, dict[str, Any]]:
        if not self._noise:
            self._noise = self.np_random.normal(0, NOISE_STD, 2 * self.episode_steps).view(complex).tolist()
        position = self._position + STEP_SIZE * self._turn * complex(*action) + self._noise.pop()
        if abs(position) > 1:
            position = complex(min(max(position.real, -1), 1), min(max(position.imag, -1), 1))
        self._position = position
        return -abs(position - self._goal), {}

    def _get_observation(self) -> Vector:
        return np.array((self._position.real, self._position.imag), np.float32)

    def render(self) -> NDArray[np.uint8] | None:
        """Renders the goal in green, the point in blue, and the result of action (1, 0) in orange."""
        if self.render_mode is None:
            return None
        axis = np.linspace(-1.1, 1.1, IMAGE_SIZE)
        plane = axis - 1j * axis[:, None]
        image = np.full((*plane.shape, 3), 220, np.uint8)
        image[np.maximum(abs(plane.real), abs(plane.imag)) <= 1] = 255
        image[abs(plane - self._goal) < 0.08] = (0, 158, 115)
        image[abs(plane - self._position - STEP_SIZE * self._turn) < 0.025] = (230, 159, 0)
        image[abs(plane - self._position) < 0.05] = (0, 114, 178)
        return image
