import gymnasium as gym
import mujoco
import numpy as np

from omegabuffer.agents import workers


def test_worker_reports_instability_and_suppresses_deprecation_warning(capfd, monkeypatch):
    monkeypatch.setattr(workers.signal, "signal", lambda *_: None)
    workers._initialize_worker()
    try:
        robot = gym.make("HalfCheetah-v5").unwrapped
        assert not capfd.readouterr().err
        robot.data.qvel[0] = np.nan
        mujoco.mj_step(robot.model, robot.data)
        assert "unstable" in capfd.readouterr().err
    finally:
        mujoco.set_mju_user_warning(None)
