import gymnasium as gym
import mujoco
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from omegabuffer.agents.envs import DriftWrapper, make
from omegabuffer.agents.envs.drift_wrapper import PARAMETERS


class Puck(gym.Env):
    """A puck of 2 kg, free to slide and to fall, on a floor with friction 0.5."""

    def __init__(self, actuator='<motor joint="x"/>'):
        self.model = mujoco.MjModel.from_xml_string(f"""
            <mujoco><option cone="elliptic"/><default><geom friction="0.5"/></default><worldbody>
              <geom type="plane" size="1 1 1"/>
              <body pos="0 0 0.1"><geom size="0.1" mass="2"/>
                <joint name="x" type="slide" axis="1 0 0" range="-99 99"/><joint type="slide" axis="0 0 1"/>
              </body></worldbody><actuator>{actuator}</actuator></mujoco>""")

    def reset(self, *, seed=None, options=None):
        return None, {}

    def measure_acceleration(self, force, height, x=0, seconds=0.002):
        data = mujoco.MjData(self.model)
        data.qpos, data.ctrl = (x, height), force
        mujoco.mj_step(self.model, data, round(seconds / 0.002))
        return data.qvel / seconds


def make_drifted_puck(parameter, **puck):
    env = DriftWrapper(Puck(**puck), parameter, schedule=lambda time: 2)
    for _ in range(3):
        env.reset()
    return env.unwrapped


@pytest.mark.parametrize(
    ("parameter", "expected"),
    [("mass", (5, -9.81)), ("gain", (20, -9.81)), ("gravity", (10, -19.62)), ("friction", (10, -9.81))],
)
def test_free_flight_acceleration_scales_without_compounding(parameter, expected):
    assert make_drifted_puck(parameter).measure_acceleration(force=20, height=5) == pytest.approx(expected)


def test_sliding_follows_coulomb_friction():
    assert make_drifted_puck("friction").measure_acceleration(40, height=0, seconds=2)[0] == pytest.approx(
        20 - 9.81, rel=0.05
    )


def test_gain_drift_preserves_servo_set_point():
    puck = make_drifted_puck("gain", actuator='<position joint="x" kp="10"/>')
    assert puck.measure_acceleration(1, height=5, x=1)[0] == 0
    assert puck.measure_acceleration(1, height=5, x=0)[0] == pytest.approx(10)


def test_mass_drift_updates_derived_constants():
    assert make_drifted_puck("mass").model.dof_invweight0 == pytest.approx(Puck().model.dof_invweight0 / 2)


@pytest.mark.filterwarnings("ignore:.*(infinity|unwrapped)")
@pytest.mark.parametrize("parameter", PARAMETERS)
def test_default_schedule_on_gymnasium_task(parameter):
    def run_episode(env, episode):
        _, info = env.reset(seed=0, options={"episode": episode})
        return info.get("task"), [env.step(np.float32([0.5, -0.5, 0.5]))[0] for _ in range(40)][-1]

    env = make("Hopper-v5", drift=parameter, drift_speed=5)
    check_env(env, skip_render_check=True)
    _, baseline = run_episode(make("Hopper-v5"), 0)
    for episode, log_factor in [(5, 1), (15, -1), (20, 0)]:
        task, observation = run_episode(env, episode)
        assert task == pytest.approx([log_factor])
        assert np.allclose(observation, baseline, atol=1e-4) == (log_factor == 0)


def test_invalid_drift_is_rejected():
    with pytest.raises(ValueError, match="one of mass"):
        make("Hopper-v5", drift="wind")
    with pytest.raises(ValueError, match="requires a MuJoCo task"):
        make("Pendulum-v1", drift="mass")
    with pytest.raises(ValueError, match="no gravity"):
        make("Pusher-v5", drift="gravity")
    with pytest.raises(ValueError, match="no friction"):
        make("InvertedPendulum-v5", drift="friction")
    with pytest.raises(ValueError, match="motors and servos"):
        DriftWrapper(Puck('<muscle joint="x" lengthrange="-1 1"/>'), "gain")
    with pytest.raises(ValueError, match="positive"):
        make("Hopper-v5", drift="mass", schedule=lambda time: 0).reset()
