"""The base of the MuJoCo environments."""

from typing import Any

import mujoco
import numpy as np
from numpy.typing import NDArray

from omegabuffer.agents.envs.base import DriftingEnv

IMAGE_SIZE = 480


class SimulatedEnv(DriftingEnv):
    """A drifting environment that MuJoCo simulates and renders.

    Attributes:
        model: The current task's model.
        data: Its state.
    """

    model: mujoco.MjModel
    data: mujoco.MjData
    _renderer: "mujoco.Renderer | None" = None

    def __getstate__(self) -> dict[str, Any]:
        """Omits the renderer, whose graphics context cannot be copied."""
        return vars(self) | {"_renderer": None}

    def _get_camera(self) -> str | mujoco.MjvCamera:
        """Returns the name of one of the model's cameras, or a free camera."""
        return "track"

    def render(self) -> NDArray[np.uint8] | None:
        """Renders the scene. Without a display, set the environment variable MUJOCO_GL to egl or osmesa."""
        if self.render_mode is None:
            return None
        if self._renderer is None or self._renderer.model is not self.model:
            self.close()
            self._renderer = mujoco.Renderer(self.model, IMAGE_SIZE, IMAGE_SIZE)
        # These refresh positions only: unlike mj_forward they cannot alter the next step.
        for update_positions in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight):
            update_positions(self.model, self.data)
        self._renderer.update_scene(self.data, self._get_camera())
        return self._renderer.render()

    def close(self) -> None:
        """Releases the graphics context."""
        if self._renderer is not None:
            self._renderer.close()
            self._renderer = None
