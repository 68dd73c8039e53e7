import copy
import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from omegabuffer.agents.envs import NAMES, make
from omegabuffer.agents.envs.schedule import get_task_index

pytestmark = pytest.mark.filterwarnings("ignore:.*infinity")
REPRESENTATIVE_NAMES = ["rotate", "windvel", "dclaw"]


def run_python(code, directory, **variables):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=directory, env=os.environ | variables, capture_output=True, text=True)


def collect_tasks(env, count):
    return np.array([env.reset()[1]["task"] for _ in range(count)])


@pytest.mark.parametrize("name", NAMES)
def test_passes_env_checker_and_truncates_at_episode_steps(name):
    env = make(name)
    assert env is env.unwrapped
    assert env.spec.namespace == "omegabuffer"
    check_env(env, skip_render_check=True, skip_close_check=True)
    observation, _ = env.reset(seed=0)
    assert observation.dtype == env.observation_scale.dtype == np.float32
    assert observation.shape == env.observation_scale.shape
    steps = {"windvel": 50, "dclaw": 40, "dclaw-slow": 40}.get(name, 25)
    done_flags = [env.step(env.action_space.sample())[2:4] for _ in range(steps)]
    assert done_flags == [(False, False)] * (steps - 1) + [(False, True)]


@pytest.mark.parametrize("name", REPRESENTATIVE_NAMES)
def test_episode_option_selects_task(name):
    expected = collect_tasks(make(name), 12)
    assert len(np.unique(expected, axis=0)) >= 6
    other = make(name)
    assert (other.reset(seed=5, options={"episode": 7})[1]["task"] == expected[7]).all()
    assert (collect_tasks(other, 4) == expected[8:]).all()
    assert (other.reset(seed=5)[1]["task"] == expected[0]).all()
    assert (collect_tasks(make(name, drift_speed=2), 6) == expected[::2]).all()
    assert (collect_tasks(make(name, drift_speed=0), 12) == expected[0]).all()


@pytest.mark.parametrize("name", REPRESENTATIVE_NAMES)
def test_deepcopy_preserves_state_and_actions_are_clipped(name):
    env = make(name)
    env.reset(seed=0)
    clone = copy.deepcopy(env)
    action = np.resize([3.0, -7.0], env.action_space.shape)
    for _ in range(3):
        actual, reference = env.step(action), clone.step(np.sign(action))
        assert (actual[0] == reference[0]).all()
        assert actual[1] == reference[1]
    assert action[0] == 3


def test_task_index_tolerates_rounding_error():
    assert get_task_index(100 * 0.58, 2, 100) == 29


def test_invalid_calls_raise_descriptive_errors():
    env = make("goal")
    with pytest.raises(gym.error.ResetNeeded):
        env.step([0, 0])
    for episode in (-1, 1.5):
        with pytest.raises(ValueError, match="episode"):
            env.reset(options={"episode": episode})
    env.reset()
    with pytest.raises(ValueError, match="shape"):
        env.step([[0, 0]])
    with pytest.raises(ValueError, match="NaN"):
        env.step([0, np.nan])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("rotat", {}, "neither one of rotate"),
        ("CartPole-v1", {}, "continuous actions"),
        ("Pendulum-v1", {"drift_speed": 2}, "does not drift"),
        ("rotate", {"drift": "mass"}, "built-in drift"),
        ("rotate", {"drift_speed": -1}, "drift_speed"),
        ("rotate", {"drift_speed": np.nan}, "drift_speed"),
        ("rotate", {"period": 0}, "period"),
        ("rotate", {"max_episode_steps": 9}, "fixed length"),
        ("dclaw", {"valves": [10]}, "0 to 9"),
        ("dclaw", {"physics_steps": 2}, "physics_steps"),
    ],
)
def test_invalid_options_raise_descriptive_errors(name, options, message):
    with pytest.raises(ValueError, match=message):
        make(name, **options)


def test_gymnasium_spaces_are_standardised():
    actual, reference = make("Pendulum-v1"), gym.make("Pendulum-v1")
    assert actual.action_space == gym.spaces.Box(-1, 1, (1,), np.float32)
    for env in (actual, reference):
        env.reset(seed=0, options={"episode": 3})
    assert (actual.step(np.float32([0.5]))[0] == reference.step(np.float32([1]))[0]).all()
    assert make("InvertedPendulum-v5").reset(seed=0)[0].dtype == np.float32


def test_mujoco_is_imported_lazily_and_without_warnings(tmp_path):
    code = """
import sys, gymnasium, omegabuffer.agents.envs
gymnasium.make("omegabuffer/Switch-v0").reset()
assert "mujoco" not in sys.modules
gymnasium.make("omegabuffer/WindVel-v0")
"""
    result = run_python(code, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert not list(tmp_path.iterdir())


def test_mujoco_frames_change_with_state(tmp_path):
    # MuJoCo picks its graphics library on import, hence the other process.
    probe = "import mujoco; mujoco.GLContext(8, 8).make_current()"
    for library in ("osmesa", "egl"):
        if run_python(probe, tmp_path, MUJOCO_GL=library).returncode == 0:
            break
    else:
        pytest.skip("needs OSMesa or EGL to render without a display")
    code = """
from omegabuffer.agents.envs import make
for name, options in (("windvel", {}), ("dclaw", {"valves": [0, 4], "period": 1})):
    env = make(name, render_mode="rgb_array", **options)
    env.reset(seed=0)
    first = env.render()
    assert first.shape == (480, 480, 3) and first.dtype == "uint8"
    env.reset()
    second = env.render()
    env.step(env.action_space.high)
    assert (first != second).mean() > 0.005 and (second != env.render()).mean() > 0.005
    env.close()
"""
    result = run_python(code, tmp_path, MUJOCO_GL=library)
    assert result.returncode == 0, result.stderr
