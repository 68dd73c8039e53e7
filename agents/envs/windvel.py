"""Half-Cheetah WindVel (Xie, Harrison and Finn 2020)."""

import math
from importlib.resources import files
from typing import Any

import mujoco
import numpy as np

from omegabuffer.agents.envs.base import Vector
from omegabuffer.agents.envs.simulated import SimulatedEnv

PHYSICS_STEPS = 5
RESET_NOISE = 0.1
ACTION_COST = 0.05
VELOCITY_SCALE = 0.15


class WindVelEnv(SimulatedEnv):
    """Run at a hidden target velocity in a hidden wind, both changing between episodes.

    In episode i the wind is 10·sin(0.2·i) newtons and the target is v = 1.5 + 1.5·sin(0.5·i) m/s. The
    reward is -|velocity - v| - 0.05·Σa². Dynamics, initial states and observations are `HalfCheetah-v5`'s.
    `info["task"]` is (wind / 10, (v - 1.5) / 1.5).

    Args:
        wind_offset: Newtons added to the wind; some papers use 10.
        drift_speed: Multiplies the episode index; 0 stops the drift.
        render_mode: None or "rgb_array".
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012
    episode_steps = 50

    def __init__(
        self, *, wind_offset: float = 0.0, drift_speed: float = 1.0, render_mode: str | None = None
    ) -> None:
        if not math.isfinite(wind_offset):
            raise ValueError(f"wind_offset must be a finite force, not {wind_offset!r}")
        super().__init__(
            action_size=6,
            observation_scale=[1] * 8 + [VELOCITY_SCALE] * 9,
            drift_speed=drift_speed,
            render_mode=render_mode,
        )
        self.wind_offset = wind_offset
        spec = mujoco.MjSpec.from_file(str(files("gymnasium") / "envs/mujoco/assets/half_cheetah.xml"))
        # Left to the compiler, this deprecated setting prints a warning and writes a log file.
        total_mass, spec.compiler.settotalmass = spec.compiler.settotalmass, -1
        self.model = spec.compile()
        self.data = mujoco.MjData(self.model)
        if total_mass > 0:
            mujoco.mj_setTotalmass(self.model, total_mass)
            mujoco.mj_setConst(self.model, self.data)
        self._target_velocity = 0.0

    def _start_episode(self, time: float) -> tuple[float, float]:
        wind = self.wind_offset + 10 * math.sin(0.2 * time)
        target_phase = math.sin(0.5 * time)
        self._target_velocity = 1.5 + 1.5 * target_phase
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos += self.np_random.uniform(-RESET_NOISE, RESET_NOISE, self.model.nq)
        self.data.qvel += RESET_NOISE * self.np_random.standard_normal(self.model.nv)
        self.data.qfrc_applied[0] = wind
        return wind / 10, target_phase

    def _apply_action(self, action: list[float]) -> tuple[float, dict[str, Any]]:
        self.data.ctrl[:] = action
        mujoco.mj_step(self.model, self.data, PHYSICS_STEPS)
        error = abs(self.data.qvel.item(0) - self._target_velocity)
        return -error - ACTION_COST * math.hypot(*action) ** 2, {}

    def _get_observation(self) -> Vector:
        return np.concatenate((self.data.qpos[1:], self.data.qvel), dtype=np.float32)
