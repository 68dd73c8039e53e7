"""Training with user-defined environments and agents."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from omegabuffer.agents import envs, load_policy
from omegabuffer.agents.evaluation import evaluate
from omegabuffer.agents.settings import Settings
from omegabuffer.agents.training import train
from omegabuffer.runs.directory import read_tensors

FLOAT32_MAX = np.finfo(np.float32).max


class Arm(gym.Env):
    """Gives a reward of 1 per step, and reuses its observation array as a simulator might."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, low=(-1, -1), high=(1, 1), terminal_step=None):
        self.action_space, self.terminal_step = spaces.Box(np.float32(low), np.float32(high)), terminal_step
        self.actions, self.resets, self.state = [], 0, np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.resets, self.state[:] = 0, self.resets + 1, 0
        return self.state, {}

    def step(self, action):
        self.actions.append(action.copy())
        self.steps, self.state[:] = self.steps + 1, np.tanh(action)
        action *= 100
        return self.state, np.ones(1), self.steps == self.terminal_step, False, {}


def run_training(out, env, agent=None, **overrides):
    defaults = {
        "steps": 60,
        "hidden": 8,
        "batch_size": 8,
        "random_episodes": 1,
        "capacity": 5000,
        "replay": "uniform",
    }
    return train(Settings(env=env, out=out, plot=False, progress=False, **defaults | overrides), agent=agent)


def test_joint_with_equal_bounds_is_constant(tmp_path):
    arm = Arm((-4, 0.3), (0, 0.3))
    run_training(tmp_path, lambda: arm, episode_steps=20)
    moving, locked = np.transpose(arm.actions)
    assert (locked == np.float32(0.3)).all()
    assert -4 <= moving.min() < -3 < -1 < moving.max() <= 0


@pytest.mark.parametrize("bound", [np.inf, FLOAT32_MAX, 1e10])
def test_unbounded_actions_are_rejected_before_first_step(tmp_path, bound):
    arm = Arm((-1, 0), (1, bound))
    with pytest.raises(ValueError, match="bounded actions"):
        run_training(tmp_path, lambda: arm)
    assert not arm.actions


def test_in_place_mutation_by_environment_does_not_affect_stored_rows(tmp_path):
    arm = Arm(terminal_step=20)
    run_training(tmp_path, lambda: arm)
    stored = read_tensors(tmp_path / "checkpoint.pt")["replay"]["_storage"]["_storage"]
    np.testing.assert_array_equal(stored["action"], arm.actions)
    np.testing.assert_array_equal(stored["next.observation"], np.tanh(arm.actions))


def test_episode_without_time_limit_is_logged_in_segments(tmp_path):
    arms = []
    options = {"steps": 1500, "random_episodes": 5, "eval_episodes": 1, "eval_every": 2}
    episodes = run_training(tmp_path, lambda: arms.append(Arm()) or arms[-1], **options)
    assert [(row["step"], row["return"]) for row in episodes] == [(1000, 1000), (2000, 1000)]
    assert episodes[-1]["eval_return"] == 1000
    assert arms[0].resets == 1


def test_terminated_multi_segment_episode_has_one_row(tmp_path):
    episodes = run_training(tmp_path, lambda: Arm(terminal_step=1200), steps=2400, random_episodes=5)
    assert episodes == [
        {"episode": 0, "step": 1200, "return": 1200},
        {"episode": 1, "step": 2400, "return": 1200},
    ]


def test_env_function_is_never_loaded_from_settings_file(tmp_path):
    def make_arm():
        return Arm(terminal_step=20)

    run_training(tmp_path, make_arm)
    assert len(train(Settings(env=make_arm, steps=80, out=tmp_path))) == 4
    assert evaluate(tmp_path, 2, env=make_arm) == [20, 20]
    with pytest.raises(ValueError, match=r"make_arm\(\), is user code"):
        evaluate(tmp_path)
    path = tmp_path / "settings.json"
    path.write_text(path.read_text().replace("make_arm()", "some_module:Arm-v0"))
    with pytest.raises(ValueError, match="user code"):
        train(Settings(out=tmp_path))


def test_env_functions_with_same_name_get_distinct_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(run_training(None, lambda: Arm(terminal_step=20))) == 3
    assert len(run_training(None, lambda: Arm(terminal_step=30))) == 2


class RejectOptions(gym.Wrapper):
    """Accepts no reset options, and uses `info["task"]` for a name."""

    def reset(self, *, seed=None, options=None):
        assert options is None
        observation, info = self.env.reset(seed=seed)
        return observation, {"task": "open-drawer"} | info


@pytest.mark.parametrize(
    "overrides",
    [{}, {"drift": "mass", "replay": "oracle"}, {"fault_schedule": "10 delay=1", "replay": "oracle"}],
)
def test_train_and_evaluate_pass_no_reset_options(tmp_path, overrides):
    def make_env():
        return RejectOptions(gym.make("Reacher-v5", max_episode_steps=10))

    assert len(run_training(tmp_path, make_env, steps=30, eval_episodes=1, eval_every=1, **overrides)) == 3
    assert len(evaluate(tmp_path, 1, env=make_env)) == 1


def test_drift_and_fault_inside_user_wrapper_follow_resumed_run(tmp_path):
    def make_env():
        return RejectOptions(envs.FaultWrapper(gym.make("omegabuffer/RotateFast-v0"), 75, gains={0: -1}))

    for steps in (50, 125):
        run_training(tmp_path, make_env, steps=steps, replay="oracle")
    tasks = read_tensors(tmp_path / "checkpoint.pt")["replay"]["_storage"]["_storage"]["task"][::25]
    angles = 2 * np.pi * np.arange(5) / 40
    np.testing.assert_allclose(tasks, np.c_[np.cos(angles), np.sin(angles), [0, 0, 0, 1, 1]], atol=1e-6)


def test_invalid_env_raises_descriptive_error(tmp_path):
    with pytest.raises(ValueError, match="function that returns"):
        run_training(tmp_path, Arm())
    with pytest.raises(ValueError, match="not NoneType"):
        run_training(tmp_path, lambda: None)


def test_policy_accepts_unflattened_observations(tmp_path):
    space = spaces.Dict([("z", Arm.observation_space), ("gear", spaces.Tuple([spaces.Discrete(3, start=1)]))])

    def make_arm():
        return gym.wrappers.TransformObservation(
            Arm((0, 0), (5, 9), 20), lambda x: {"z": x, "gear": (2,)}, space
        )

    run_training(tmp_path, make_arm)
    policy = load_policy(tmp_path)
    expected = policy.network(torch.tensor([0.5, -0.5, 0, 0, 1]))
    np.testing.assert_array_equal(policy({"gear": (3,), "z": [0.5, -0.5]}), expected)


class ConstantAgent:
    """Returns an action of ones, and counts its updates."""

    history_steps = 0

    def __init__(self, observation_size, action_size, seed):
        self.action, self.updates = np.ones(action_size), 0

    def act(self, observation, history=None, *, explore=True):
        return self.action

    def update(self, batch):
        self.updates += 1
        return batch.reward.flatten()

    def state_dict(self):
        return {"updates": self.updates}

    def load_state_dict(self, state_dict):
        self.updates = state_dict["updates"]


def test_custom_agent_trains_and_resumes(tmp_path):
    for steps in (50, 100):
        run_training(tmp_path, "rotate", ConstantAgent, steps=steps, replay="prioritized")
    assert read_tensors(tmp_path / "checkpoint.pt")["agent"] == {"updates": 75}
    with pytest.raises(ValueError, match="a run of ConstantAgent, not SAC"):
        train(Settings(out=tmp_path, steps=200))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
class TestCopies:
    @pytest.mark.parametrize("name", ["switch", "windvel", "dclaw"])
    def test_built_in_env_copy_reproduces_original(self, clone, name):
        def continue_rollout(env):
            return [env.step(action)[0] for _ in range(5)] + [
                env.reset()[0],
                env.reset()[0],
                env.step(action)[0],
            ]

        env = envs.make(name, fault={"step": 3, "gains": {0: -1}})
        action = env.action_space.high / 2
        env.reset(seed=0)
        env.step(action)
        np.testing.assert_array_equal(continue_rollout(clone(env)), continue_rollout(env))

    def test_drift_wrapper_copy_scales_its_own_model(self, clone):
        env = envs.make("Hopper-v5", drift="mass")
        masses = env.unwrapped.model.body_mass.copy()
        env.reset(options={"episode": 25})
        duplicate = clone(env)
        duplicate.reset(options={"episode": 75})
        np.testing.assert_allclose(duplicate.unwrapped.model.body_mass, masses / 2)
        np.testing.assert_allclose(env.unwrapped.model.body_mass, masses * 2)
