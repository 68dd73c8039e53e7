"""D'Claw valve turning, with a cycle of ten valves (Ahn et al. 2019; Yang et al. 2021)."""

import math
from collections.abc import Sequence
from numbers import Integral
from operator import itemgetter
from os import PathLike
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from numpy.typing import ArrayLike

from omegabuffer.agents.envs.base import Vector
from omegabuffer.agents.envs.dclaw_model import VALVE_JOINT, build_model, load_model
from omegabuffer.agents.envs.dclaw_valves import VALVES
from omegabuffer.agents.envs.schedule import get_task_index, validate_period
from omegabuffer.agents.envs.simulated import SimulatedEnv

STEP_SECONDS = 0.1
PUBLISHED_PHYSICS_STEPS = 40
FAST_PHYSICS_STEPS = 22
RESET_POSE = (0.0, -math.pi / 3, math.pi / 3) * 3
ACTION_SCALE = (0.48, math.pi / 3, math.pi / 2) * 3
MAX_JOINT_DELTA = 0.1 * math.pi
MIN_PENALISED_SPEED = 0.5
NEAR_TOLERANCE, SUCCESS_TOLERANCE = 0.25, 0.1
VELOCITY_SCALE = 0.3


class DClawEnv(SimulatedEnv):
    """Turn a valve by half a turn with a three-fingered hand, while the valve changes between episodes.

    The observation is nine joint angles, nine joint velocities, the cosine and sine of the valve's angle,
    and the remaining angle to the target. `info["task"]` is the valve, one-hot, and each step's
    `info["is_success"]` says whether the valve is within 0.1 rad of its target.

    Args:
        period: Episodes before the valve changes.
        valves: The valves to use, 0 to 9, in an order that repeats. The default is all ten, shuffled.
        order_seed: Seeds that shuffle. It is independent of `reset`'s seed, so that a second instance
            uses the same valve in the same episode.
        model_dir: A directory of MJCF files, `valve0.xml` to `valve9.xml`, to replace the built-in model.
        physics_steps: Simulation steps in each 0.1 s step: by default 22, or the published 40 with
            `model_dir`.
        drift_speed: Multiplies the episode index; 0 stops the drift.
        render_mode: None or "rgb_array".
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    episode_steps = 40

    def __init__(
        self,
        *,
        period: float = 2,
        valves: Sequence[int] | None = None,
        order_seed: int = 0,
        model_dir: str | PathLike[str] | None = None,
        physics_steps: int | None = None,
        drift_speed: float = 1.0,
        render_mode: str | None = None,
    ) -> None:
        super().__init__(
            action_size=9,
            observation_scale=[1] * 9 + [VELOCITY_SCALE] * 9 + [1] * 3,
            drift_speed=drift_speed,
            render_mode=render_mode,
        )
        if valves is None:
            valves = np.random.default_rng(order_seed).permutation(len(VALVES)).tolist()
        if len(valves) == 0 or not set(valves) <= set(range(len(VALVES))):
            raise ValueError(f"valves must list one or more of the numbers 0 to 9, not {valves!r}")
        if physics_steps is None:
            physics_steps = FAST_PHYSICS_STEPS if model_dir is None else PUBLISHED_PHYSICS_STEPS
        if not isinstance(physics_steps, Integral) or physics_steps < 10:
            # With fewer, the timestep exceeds half the contact time constant, and MuJoCo softens contacts.
            raise ValueError(f"physics_steps must be an integer, 10 or more, not {physics_steps!r}")
        self.period: float = validate_period(period)
        self.valves: tuple[int, ...] = tuple(map(int, valves))
        self.physics_steps: int = int(physics_steps)
        self._simulations: dict[int, tuple[mujoco.MjModel, mujoco.MjData]] = {}
        for valve in set(self.valves):
            if model_dir is None:
                model = build_model(valve, scenery=render_mode is not None)
            else:
                model = load_model(Path(model_dir).expanduser(), valve)
            model.opt.timestep = STEP_SECONDS / physics_steps
            self._simulations[valve] = model, mujoco.MjData(model)
        self._load_valve(self.valves[0])

    def _get_camera(self) -> mujoco.MjvCamera:
        camera = mujoco.MjvCamera()
        camera.lookat, camera.distance = (0, 0, 0.17), 0.62
        camera.azimuth, camera.elevation = 60, -28
        return camera

    def _load_valve(self, valve: int) -> None:
        """Switches to a valve's simulation, in the reset pose."""
        self.model, self.data = self._simulations[valve]
        # A custom model may have additional joints, so look up the indices.
        joints = [*self.model.actuator_trnid[:, 0], self.model.joint(VALVE_JOINT).id]
        positions = self.model.jnt_qposadr[joints].tolist()
        self._pick_angles = itemgetter(*positions)
        self._pick_velocities = itemgetter(*self.model.jnt_dofadr[joints[:-1]].tolist())
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[positions] = (*RESET_POSE, 0)
        self._read_state()

    def _read_state(self) -> None:
        *self._angles, self._valve_angle = self._pick_angles(self.data.qpos.tolist())
        self._velocities = self._pick_velocities(self.data.qvel.tolist())
        # In (-π, π], so that it is +π at reset, as published.
        self._error = math.pi - self._valve_angle % math.tau

    def _start_episode(self, time: float) -> ArrayLike:
        valve = self.valves[get_task_index(time, self.period, len(self.valves))]
        self._load_valve(valve)
        return np.arange(len(VALVES)) == valve

    def _apply_action(self, action: list[float]) -> tuple[float, dict[str, Any]]:
        self.data.ctrl = [
            min(max(value * scale, angle - MAX_JOINT_DELTA), angle + MAX_JOINT_DELTA)
            for value, scale, angle in zip(action, ACTION_SCALE, self._angles, strict=True)
        ]
        mujoco.mj_step(self.model, self.data, self.physics_steps)
        self._read_state()
        distance = abs(self._error)
        speed_cost = math.hypot(
            *[velocity for velocity in self._velocities if abs(velocity) >= MIN_PENALISED_SPEED]
        )
        bonus = 10 * (distance < NEAR_TOLERANCE) + 50 * (distance < SUCCESS_TOLERANCE)
        reward = bonus - 5 * distance - math.dist(self._angles, RESET_POSE) - speed_cost
        return reward, {"is_success": distance < SUCCESS_TOLERANCE}

    def _get_observation(self) -> Vector:
        valve = math.cos(self._valve_angle), math.sin(self._valve_angle), self._error
        return np.array((*self._angles, *self._velocities, *valve), np.float32)
