import gymnasium as gym
import mujoco
import numpy as np
import pytest

from omegabuffer.agents.envs import make


@pytest.mark.parametrize(("episode", "speed", "offset"), [(0, 1, 0), (8, 1, 0), (230, 0.1, 0), (3, 1, 10)])
def test_matches_half_cheetah_with_applied_force(episode, speed, offset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Loading HalfCheetah-v5 writes a log file.
    env, reference = make("windvel", drift_speed=speed, wind_offset=offset), gym.make("HalfCheetah-v5")
    wind = offset + 10 * np.sin(0.2 * episode * speed)
    target = 1.5 + 1.5 * np.sin(0.5 * episode * speed)
    observation, info = env.reset(seed=1, options={"episode": episode})
    assert observation == pytest.approx(reference.reset(seed=1)[0])
    assert info["task"] == pytest.approx([wind / 10, (target - 1.5) / 1.5])
    reference.unwrapped.data.qfrc_applied[0] = wind
    for action in np.random.default_rng(0).uniform(-1, 1, (50, 6)):
        observation, reward, *_ = env.step(action)
        expected = reference.step(action)[0]
        assert observation == pytest.approx(expected, abs=1e-5)
        assert reward == pytest.approx(-abs(expected[8] - target) - 0.05 * action @ action)


def test_wind_acceleration_equals_force_over_mass():
    def measure_velocity(offset):
        env = make("windvel", wind_offset=offset)
        env.reset(seed=0)
        env.data.qpos[1] = 10  # Clear of the ground.
        for _ in range(20):
            env.step(np.zeros(6))
        mujoco.mj_subtreeVel(env.model, env.data)
        return env.data.body("torso").subtree_linvel[0]

    assert measure_velocity(7) - measure_velocity(0) == pytest.approx(7 / 14, rel=0.02)
