import copy
import pickle
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env

from omegabuffer.agents.envs import DriftWrapper, FaultWrapper, make
from omegabuffer.agents.settings import Settings
from omegabuffer.agents.training import train
from omegabuffer.runs.reader import read_run_directory


class Echo(gym.Env):
    """Returns its action as the observation. The reward is 3 for movement minus 1 for effort."""

    observation_space = action_space = gym.spaces.Box(np.float32([-2, 0]), np.float32([2, 4]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(2, np.float32), {}

    def step(self, action):
        return np.float32(action), 2.0, False, False, {"reward_moving": 3.0}


gym.register("Echo-v0", Echo, max_episode_steps=10)


def test_fault_starts_at_reset_and_actions_are_clipped():
    env, action = FaultWrapper(Echo(), 2, gains={0: -1, 1: 10}), np.float32([1, 1])
    assert env.reset()[1]["task"] == [0]
    assert [env.step(action)[0].tolist() for _ in range(3)] == [[1, 1]] * 3
    assert env.reset()[1]["task"] == [1]
    assert env.step(action)[0].tolist() == [-1, 4]
    assert action.tolist() == [1, 1]
    assert env.reset(options={"step": 0})[1]["task"] == [0]
    assert env.reset(seed=0, options={"step": 2})[1]["task"] == [1]


def test_zero_gain_applies_in_original_action_units():
    env = make("Echo-v0", fault={"step": 0, "gains": {1: 0}})
    env.reset()
    assert env.step(np.float32([1, 1]))[0].tolist() == [2, 0]


@pytest.mark.parametrize(("term", "reward"), [("all", -2), ("reward_moving", -4)])
def test_reward_reversal_applies_to_total_or_one_term(term, reward):
    env = FaultWrapper(Echo(), 0, reverse_reward=term)
    env.reset()
    assert env.step(np.zeros(2))[1] == reward


def test_fault_flag_is_appended_to_drift_task():
    env = make("Hopper-v5", drift="mass", fault={"step": 0, "gains": {0: 0}})
    assert env.reset(options={"episode": 25})[1]["task"].tolist() == [1, 1]


def test_invalid_faults_are_rejected():
    with pytest.raises(ValueError, match="motors are 0 to 1"):
        FaultWrapper(Echo(), 0, gains={2: 0})
    with pytest.raises(ValueError, match="continuous"):
        FaultWrapper(gym.make("CartPole-v1"), 0, gains={0: 0})
    with pytest.raises(ValueError, match="it has all, reward_moving"):
        FaultWrapper(Echo(), 100, reverse_reward="reward_forward").step(np.zeros(2))
    with pytest.raises(ValueError, match="requires fault_step"):
        Settings(fault_gains="0:0").filled()
    with pytest.raises(ValueError, match="MOTOR:GAIN"):
        Settings(fault_step=1, fault_gains="-1")


def test_fault_step_holds_after_resume_and_in_evaluation(tmp_path):
    fault = {"episode_steps": 5, "fault_step": 12, "fault_reward": "all", "replay": "oracle"}
    settings = Settings(env="Echo-v0", **fault, eval_episodes=2, eval_every=1, out=tmp_path, plot=False)
    train(replace(settings, steps=10))
    episodes = train(replace(settings, steps=25))
    assert [row["return"] for row in episodes] == [10, 10, 10, -10, -10]
    assert [row["eval_return"] for row in episodes] == [10, 10, 10, -10, -10]


@pytest.mark.parametrize("seeds", [range(4), [7] * 4])
def test_steps_are_counted_across_seeded_resets(seeds):
    env, tasks = FaultWrapper(Echo(), 2, gains={0: -1}), []
    for seed in seeds:
        tasks += env.reset(seed=seed)[1]["task"].tolist()
        env.step(np.zeros(2))
    assert tasks == [0, 0, 1, 1]


def test_actions_are_delayed_then_swapped_then_scaled():
    env, action = FaultWrapper(Echo(), 0, delay=2, swaps={0: 1}, gains={0: -0.5}), np.zeros(2, np.float32)
    for _ in range(2):
        env.reset()
        observations = []
        for value in range(1, 5):
            action[:] = value / 2, value
            observations.append(env.step(action)[0].tolist())
        assert observations == [[0, 0], [0, 0], [-0.5, 0.5], [-1, 1]]


def test_sensor_offset_applies_to_reset_and_step_and_widens_the_space():
    env = FaultWrapper(Echo(), 0, sensor_offsets={1: 3})
    assert env.reset()[0].tolist() == [0, 3]
    observation = env.step(np.float32([1, 4]))[0]
    assert observation.tolist() == [1, 7]
    assert observation in env.observation_space


def test_target_speed_replaces_forward_reward():
    env = FaultWrapper(gym.make("Hopper-v5"), 0, target_speed=1.5)
    env.reset(seed=0)
    _, reward, _, _, info = env.step(np.float32([1, 1, 1]))
    assert reward == pytest.approx(1 - abs(info["x_velocity"] - 1.5) - 3e-3)


def measure_free_flight_acceleration(env):
    """Returns the (x, z) acceleration of the centre of mass."""
    task = env.unwrapped
    task.data.qpos[1], task.data.qvel[:] = 10, 0
    mujoco.mj_step(task.model, task.data, 10)
    mujoco.mj_forward(task.model, task.data)
    mujoco.mj_subtreeVel(task.model, task.data)
    return task.data.body("torso").subtree_linvel[::2] / (10 * task.model.opt.timestep)


def test_physical_faults_follow_newton_and_do_not_compound():
    schedule = [
        {"step": 0, "wind": -4, "gravity": 2},
        {"step": 1, "wind": -4, "payload": {"torso": 14}},
        {"step": 2},
    ]
    env = make("windvel", drift_speed=0, fault={"schedule": schedule})
    # The cheetah has 7 bodies and a mass of 14 kg.
    for step, expected in [(0, (-2, -19.62)), (0, (-2, -19.62)), (1, (-1, -9.81)), (2, (0, -9.81))]:
        env = copy.deepcopy(env)
        env.reset(seed=0, options={"step": step})
        assert measure_free_flight_acceleration(env) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("is_drift_outermost", [False, True])
def test_friction_and_joint_range_faults_combine_with_drift(is_drift_outermost):
    wrappers = [
        lambda env: DriftWrapper(env, "friction", schedule=lambda time: time + 1),
        lambda env: FaultWrapper(env, 5, friction=0.3, joint_ranges={"foot_joint": 0.5}),
    ]
    inner, outer = wrappers[::-1] if is_drift_outermost else wrappers
    env = outer(inner(gym.make("Hopper-v5")))
    model = env.unwrapped.model
    friction = model.geom_friction.copy()
    for episode, (step, factor, degrees) in enumerate([(5, 0.3, 22.5), (5, 0.3, 22.5), (0, 1, 45)]):
        env.reset(options={"step": step})
        np.testing.assert_allclose(model.geom_friction, friction * (episode + 1) * factor)
        np.testing.assert_allclose(np.degrees(model.joint("foot_joint").range), [-degrees, degrees])


def test_recurring_fault_has_the_same_task_vector():
    faults = [{"gains": {0: -1}}, {"delay": 1}, {}, {"gains": {0: -1.0}}]
    env = FaultWrapper(Echo(), schedule=[{"step": 2 * index + 2, **x} for index, x in enumerate(faults)])
    tasks = [env.reset(options={"step": step})[1]["task"].tolist() for step in (1, 2, 5, 6, 99)]
    assert tasks == [[0, 0], [1, 0], [0, 1], [0, 0], [1, 0]]


@pytest.mark.parametrize("task", ["open-drawer", {"goal": 1}, [1, [2, 3]], None])
def test_non_numeric_task_in_info_is_preserved(task, monkeypatch):
    monkeypatch.setattr(Echo, "reset", lambda *_, **__: (np.zeros(2), {"task": task}))
    info = FaultWrapper(Echo(), 0, delay=1).reset()[1]
    assert (info["task"], info["hidden_task"].tolist()) == (task, [1])


@pytest.mark.filterwarnings("ignore:.*(infinity|unwrapped)")
def test_wrapper_passes_env_checker_and_round_trips_through_json_spec():
    parameters = {"gains": {np.int64(0): np.float32(-1)}, "swaps": {1: 2}, "payload": {1: 2}, "delay": 1}
    env = FaultWrapper(gym.make("Hopper-v5"), np.int64(0), sensor_offsets={0: 1}, **parameters)
    check_env(env, skip_render_check=True)
    observations = []
    for candidate in (env, gym.make(EnvSpec.from_json(env.spec.to_json()))):
        candidate.reset(seed=0)
        observations.append([candidate.step(np.float32([1, 0.5, 0]))[0] for _ in range(3)])
    np.testing.assert_array_equal(*observations)


def test_pickle_from_before_schedules_keeps_its_fault_and_step_count():
    """The file is `make("rotate", fault={"step": 2, "gains": {0: 0}})`, after 3 steps and a reset."""
    env = pickle.loads((Path(__file__).parents[1] / "saved/fault_wrapper.pickle").read_bytes())
    positions = [env.step(np.float32([1, 0]))[0] for _ in range(4)]
    assert np.ptp(positions, axis=0).max() < 0.1
    assert env.reset()[1]["task"][-1] == 1


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("Echo-v0", {"step": 0, "mass": 2}, "'mass' is not a fault parameter"),
        ("Echo-v0", {"step": 0, "friction": 1}, "has an effect"),
        ("Echo-v0", {"step": 0, "delay": 1.5}, "delay must be a non-negative integer"),
        ("Echo-v0", {"step": 0, "swaps": {0: 0}}, "at most once"),
        ("Echo-v0", {"step": 0, "sensor_offsets": {2: 1}}, "sensors are 0 to 1"),
        ("Echo-v0", {"step": 0, "wind": np.nan}, "wind must be finite"),
        ("Echo-v0", {"step": 0, "gravity": 2}, "requires a MuJoCo task"),
        ("Echo-v0", {"step": 0, "schedule": []}, "only schedule"),
        ("Echo-v0", {"schedule": [{"delay": 1}]}, "each have a 'step'"),
        ("Echo-v0", {"schedule": [{"step": 5, "delay": 1}, {"step": 5}]}, "must increase"),
        ("Pusher-v5", {"step": 9, "gravity": 2}, "no gravity"),
        ("Hopper-v5", {"step": 9, "payload": {"world": 1}}, "names are {1: 'torso'"),
        ("Hopper-v5", {"step": 9, "joint_ranges": {"rootx": 0.5}}, "the key 'rootx'"),
    ],
)
def test_invalid_fault_arguments_are_rejected_at_construction(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        make(name, fault=arguments)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fault_schedule": "gains=0:-1"}, "STEP KEY=VALUE"),
        ({"fault_schedule": "5 mass=2"}, "unknown key 'mass'"),
        ({"fault_schedule": "5 delay=soon"}, "delay must be of type int"),
        ({"fault_schedule": "5 delay=1", "fault_step": 3}, "cannot be combined"),
        ({"fault_step": 3}, "requires fault_step, and"),
        ({"fault_step": 3, "fault_swaps": "0:1,0:2"}, "repeats a key"),
    ],
)
def test_invalid_fault_settings_are_rejected(settings, message):
    with pytest.raises(ValueError, match=message):
        Settings(**settings).filled()


def test_scheduled_run_resumes_exactly_and_is_scored_from_first_change(tmp_path):
    schedule = (
        "0 target_speed=1.5; 20 payload=torso:3 delay=1 swaps=0:1 gains=0:0.5 wind=-4; "
        "40 friction=0.5 gravity=2 sensor_offsets=1:0.2 joint_ranges=foot_joint:0.5 reward=all; 60"
    )
    options = {"episode_steps": 10, "hidden": 8, "random_episodes": 1, "capacity": 100, "plot": False}
    settings = Settings(env="Hopper-v5", fault_schedule=schedule, replay="oracle", steps=80, **options)
    expected = train(replace(settings, out=tmp_path / "uninterrupted"))
    train(replace(settings, out=tmp_path / "resumed", steps=40))
    assert train(Settings(out=tmp_path / "resumed", steps=80)) == expected
    (run,) = read_run_directory(tmp_path / "resumed")
    assert run.score == pytest.approx(np.mean([row["return"] for row in expected[2:]]))
    assert dict(run.task)["fault_schedule"] == schedule
    assert Settings(init=tmp_path / "resumed", fault_step=0, fault_wind=-1).filled().fault_schedule is None
