import copy
import pickle
import runpy
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecNormalize

from omegabuffer.report import write_report
from omegabuffer.sb3 import DiagnosticsCallback, TimeWeightedHerReplayBuffer, TimeWeightedReplayBuffer
from synthetic import FailingEstimator, RecordingEstimator, count_calls_until_signal, make_wind_rows

pytestmark = pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
BOX = gym.spaces.Box(-np.inf, np.inf, (2,))
DICT = gym.spaces.Dict(
    arm=BOX, image=gym.spaces.Box(0, 255, (1, 20, 20), np.uint8), cell=gym.spaces.Discrete(3)
)
MEMORY_OPTIMIZED = {"optimize_memory_usage": True, "handle_timeout_termination": False}


def make_small_options():
    return {"buffer_size": 500, "batch_size": 8, "learning_starts": 30, "policy_kwargs": {"net_arch": [8]}}


def fill_buffer(buffer, winds, length=25):
    """Even environments end by a time-out, and odd ones terminate."""

    def make_observation(state):
        if buffer.observation_space is not DICT:
            return state.numpy()
        # The sign of the state itself would reveal the wind, and a change that an input explains is no drift.
        image = ((20 * state[:, :1, None, None]).sin() > 0).expand(-1, 1, 20, 20).numpy().astype(np.uint8)
        return {"arm": state.numpy(), "image": 255 * image, "cell": np.ones(len(state), np.int64)}

    for row in make_wind_rows(winds, buffer.n_envs, length, stagger=3).unbind(1):
        done, next_values = row["next", "done"][:, 0].numpy(), row["next"]
        infos = [{"TimeLimit.truncated": is_done and env % 2 == 0} for env, is_done in enumerate(done)]
        observations = make_observation(row["observation"]), make_observation(next_values["observation"])
        buffer.add(*observations, row["action"].numpy(), next_values["reward"][:, 0].numpy(), done, infos)
    return buffer


def make_buffer(size=10_000, space=BOX, n_envs=1, **options):
    np.random.seed(0)
    return TimeWeightedReplayBuffer(size, space, BOX, "cpu", n_envs, **options)


def sample_seeded(buffer):
    set_random_seed(1)
    return buffer.sample(64)


def sample_new_wind_fraction(buffer):
    batch = buffer.sample(1000)
    state, next_values = batch.observations, batch.next_observations
    if isinstance(state, dict):
        state, next_values = state["arm"], next_values["arm"]
    return ((next_values - 0.5 * state - batch.actions).mean(1) < 0).float().mean()


@pytest.mark.parametrize(
    "options", [{}, {"n_envs": 4}, {"space": DICT, "n_envs": 2}, {"size": 1000, **MEMORY_OPTIMIZED}], ids=str
)
def test_samples_come_from_the_current_regime(options):
    steps = 600 // options.get("n_envs", 1)
    assert sample_new_wind_fraction(fill_buffer(make_buffer(**options), [1] * steps + [-1] * steps)) > 0.87


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize(
    ("buffer_class", "space", "options"),
    [
        (ReplayBuffer, BOX, {}),
        (ReplayBuffer, BOX, MEMORY_OPTIMIZED),
        (DictReplayBuffer, DICT, {}),
        (NStepReplayBuffer, BOX, {"n_steps": 4, "gamma": 0.9}),
    ],
)
def test_samples_equal_the_stock_buffers(buffer_class, space, options, normalized):
    stock = fill_buffer(buffer_class(90, space, BOX, "cpu", 3, **options), [1] * 47, length=7)
    buffer = fill_buffer(make_buffer(90, space, 3, **options), [1] * 47, length=7)
    normalizer = None
    if normalized:
        env = make_vec_env(lambda: gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), None, space))
        normalizer = VecNormalize(env, norm_obs_keys=["arm"] if space is DICT else None)
        (normalizer.obs_rms["arm"] if space is DICT else normalizer.obs_rms).mean += 3
        normalizer.ret_rms.var *= 4
    steps, envs = np.divmod(np.arange(90), 3)
    with patch("numpy.random.randint", return_value=envs):
        expected = stock._get_samples(steps, normalizer)
    with patch("omegabuffer.Reweighter.draw", return_value=(np.arange(90), None)):
        batch = buffer.sample(90, normalizer)
    assert type(batch) is type(expected)
    torch.testing.assert_close(batch._asdict(), expected._asdict())


def test_overwritten_step_is_never_sampled_with_optimize_memory_usage():
    buffer = fill_buffer(make_buffer(40, n_envs=2, **MEMORY_OPTIMIZED), [1] * 27)
    assert (buffer.omega() < 1e-9).nonzero()[0].tolist() == [7, 7]


def test_estimator_reads_raw_values_and_distinguishes_timeouts_from_terminations():
    env = VecNormalize(make_vec_env("Pendulum-v1", 2, env_kwargs={"max_episode_steps": 10}))
    options = {
        "replay_buffer_class": TimeWeightedReplayBuffer,
        "replay_buffer_kwargs": {"estimator": RecordingEstimator()},
    }
    model = sb3.SAC("MlpPolicy", env, **options, **make_small_options()).learn(100)
    rows = model.replay_buffer.estimator.rows
    assert torch.allclose(rows.given[:, 1:3].norm(dim=1), torch.ones(len(rows.given)))
    assert model.replay_buffer.dones.any() and not rows.terminated.any()
    assert not hasattr(model.replay_buffer_kwargs["estimator"], "rows")


def train_briefly(algorithm):
    env = "CartPole-v1" if "DQN" in algorithm.__name__ else "Pendulum-v1"
    model = algorithm(
        "MlpPolicy",
        env,
        replay_buffer_class=TimeWeightedReplayBuffer,
        n_steps=3,
        gamma=0.5,
        **make_small_options(),
    )
    buffer = model.learn(48).replay_buffer
    assert buffer.omega().shape == (48, 1)
    assert buffer.sample(99).discounts.min() == 0.125


@pytest.mark.parametrize(
    "algorithm", [sb3.SAC, sb3.TD3, sb3.DDPG, sb3.DQN, sb3_contrib.TQC, sb3_contrib.QRDQN]
)
def test_algorithms_train_with_n_step_returns(algorithm):
    train_briefly(algorithm)


def test_sbx_trains_with_n_step_returns():
    import sbx  # Imported here, because JAX starts threads and other tests fork.

    train_briefly(sbx.SAC)


def test_saved_buffer_and_model_resume(tmp_path):
    model = sb3.SAC(
        "MlpPolicy", "Pendulum-v1", replay_buffer_class=TimeWeightedReplayBuffer, **make_small_options()
    ).learn(45)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "rows")
    loaded = sb3.SAC.load(tmp_path / "model", model.env)
    loaded.load_replay_buffer(tmp_path / "rows")
    assert torch.equal(
        sample_seeded(loaded.replay_buffer).actions, sample_seeded(model.replay_buffer).actions
    )
    assert loaded.learn(5, reset_num_timesteps=False).replay_buffer.omega().shape == (50, 1)


def test_from_buffer_shares_the_stock_arrays():
    stock = pickle.loads(
        pickle.dumps(fill_buffer(ReplayBuffer(1000, BOX, BOX, "cpu", 2), [1] * 350 + [-1] * 300))
    )
    buffer = TimeWeightedReplayBuffer.from_buffer(stock)
    assert buffer.observations is stock.observations
    assert sample_new_wind_fraction(buffer) > 0.9
    buffer.reset()
    assert fill_buffer(buffer, [1] * 5).omega().tolist() == [[1, 1]] * 5


def test_unsupported_arguments_are_rejected_by_name():
    with pytest.raises(ValueError, match="Hindsight"):
        make_buffer(space=DICT, n_sampled_goal=4)
    with pytest.raises(ValueError, match="Hindsight"):
        TimeWeightedReplayBuffer.from_buffer(sb3.HerReplayBuffer(10, DICT, BOX, env=None))
    with pytest.raises(ValueError, match="optimize_memory_usage"):
        make_buffer(n_steps=2, **MEMORY_OPTIMIZED)
    with pytest.raises(TypeError, match="from_buffer"):
        sb3.SAC("MlpPolicy", "Pendulum-v1", **make_small_options()).learn(1, DiagnosticsCallback())


def test_callback_logs_diagnostics_and_report_accepts_the_buffer(tmp_path):
    model = sb3.DQN(
        "MlpPolicy",
        "CartPole-v1",
        replay_buffer_class=TimeWeightedReplayBuffer,
        seed=0,
        **make_small_options(),
    )
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(200, callback := DiagnosticsCallback(every=50), log_interval=1)
    assert [row["step"] for row in callback.log] == [1, 51, 101, 151]
    assert callback.log[-1]["effective_rows"] > 100
    assert "omega/effective_share" in (tmp_path / "progress.csv").read_text()
    assert "held-out rows" in write_report(
        model.replay_buffer, tmp_path / "report.html", log=callback.log
    ).read_text("utf-8")


def load_example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / name))["train"]


def test_examples_run(tmp_path):
    assert len(load_example("sb3_sac.py")(200, 0, False, tmp_path / "report.html")) == 1
    assert (tmp_path / "report.html").exists()
    steps, returns = zip(*load_example("single_file_dqn.py")(800, 0, False), strict=True)
    assert sum(returns) == steps[-1] + 1 > 600


@pytest.mark.parametrize("step_count", [30, 70])
@pytest.mark.parametrize(("pos", "full"), [(0, False), (10, False), (45, False), (10, True), (40, True)])
def test_index_follows_assignments_to_pos_and_full(step_count, pos, full):
    buffer = fill_buffer(make_buffer(100, n_envs=2, estimator=RecordingEstimator()), [1] * step_count)
    buffer.rewards[:] = 1
    buffer.sample(1)
    buffer.pos, buffer.full = pos, full
    fill_buffer(buffer, [1] * 3).sample(1)
    history = buffer._reweighter.history
    steps = np.arange(buffer.pos - buffer.size(), buffer.pos) % 50
    assert history.slots_at(np.arange(*history.edges[[0, -1]])).tolist() == [
        2 * step + env for step in steps for env in (0, 1)
    ]


def test_signal_during_add_leaves_the_write_complete_or_absent():
    original = fill_buffer(make_buffer(100, estimator=RecordingEstimator()), [1] * 56)
    step = np.ones((1, 2)), np.ones((1, 2)), np.ones((1, 2)), np.ones(1), np.ones(1), [{}]
    call_count = count_calls_until_signal(lambda buffer: buffer.add(*step), copy.deepcopy(original), 0)
    sizes = set()
    for call_index in range(1, call_count, 3):
        count_calls_until_signal(
            lambda buffer: buffer.add(*step), buffer := copy.deepcopy(original), call_index
        )
        sizes.add(buffer.size())
        assert buffer.dones[56, 0] == buffer.size() - 56
        assert buffer.omega().min() > 0.1
    assert sizes == {56, 57}


def test_index_is_rebuilt_after_an_exception_in_the_estimator():
    buffer = fill_buffer(make_buffer(estimator=FailingEstimator()), [1] * 60)
    buffer.estimator.error = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        fill_buffer(buffer, [1] * 60)
    assert pickle.loads(pickle.dumps(buffer)).omega().min() > 0.1
    assert buffer.omega().min() > 0.1


@pytest.mark.parametrize("buffer_class", [None, TimeWeightedReplayBuffer])
def test_from_buffer_keeps_the_n_step_returns_of_the_model(buffer_class, tmp_path):
    sb3.SAC("MlpPolicy", "Pendulum-v1", **make_small_options()).learn(20).save_replay_buffer(
        tmp_path / "rows"
    )
    options = {"replay_buffer_class": buffer_class, "n_steps": 3, "gamma": 0.5, **make_small_options()}
    model = sb3.SAC("MlpPolicy", "Pendulum-v1", **options)
    model.load_replay_buffer(tmp_path / "rows")
    assert TimeWeightedReplayBuffer.from_buffer(model.replay_buffer).sample(99).discounts.min() == 0.125
    assert TimeWeightedReplayBuffer.from_buffer(model.replay_buffer, n_steps=1).sample(9).discounts is None


class GoalEnv(gym.Env):
    """Moves by `gain` times the action, for 20 steps."""

    observation_space = gym.spaces.Dict(observation=BOX, achieved_goal=BOX, desired_goal=BOX)
    action_space, gain = gym.spaces.Box(-1, 1, (2,)), 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.normal(size=(2, 2)).astype(np.float32)
        self.step_count = 0
        return self.make_observation(), {}

    def step(self, action):
        self.position, self.step_count = self.position + 0.3 * self.gain * action, self.step_count + 1
        reward = self.compute_reward(self.position, self.goal, {})
        return self.make_observation(), reward, False, self.step_count == 20, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.linalg.norm(achieved_goal - desired_goal, axis=-1)

    def make_observation(self):
        return {"observation": self.position, "achieved_goal": self.position, "desired_goal": self.goal}


def make_her_model(buffer_class=TimeWeightedHerReplayBuffer, n_envs=1, **options):
    options = make_small_options() | {"buffer_size": 2000, "learning_starts": 10**6, "seed": 0} | options
    return sb3.SAC(
        "MultiInputPolicy", make_vec_env(GoalEnv, n_envs), replay_buffer_class=buffer_class, **options
    )


def test_hindsight_samples_come_from_the_current_regime():
    model = make_her_model().learn(600)
    model.env.envs[0].unwrapped.gain = -1
    batch = model.learn(610, reset_num_timesteps=False).replay_buffer.sample(1000)
    displacement = batch.next_observations["observation"] - batch.observations["observation"]
    assert ((displacement * batch.actions).sum(1) < 0).float().mean() > 0.9


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_hindsight_batches_equal_the_stock_buffers_for_the_same_rows(strategy):
    options = {"replay_buffer_kwargs": {"goal_selection_strategy": strategy}, "buffer_size": 100}
    stock = make_her_model(sb3.HerReplayBuffer, 2, **options).learn(150).replay_buffer
    buffer = TimeWeightedHerReplayBuffer.from_buffer(stock, RecordingEstimator())
    slots = buffer._sample_finished_slots(64)
    assert stock.ep_length.ravel()[slots].all() and not stock.ep_length.all()
    with patch("numpy.random.choice", return_value=slots):
        expected = sample_seeded(stock)
    with patch.object(buffer, "_sample_finished_slots", return_value=slots):
        torch.testing.assert_close(sample_seeded(buffer)._asdict(), expected._asdict())


def test_hindsight_samples_finished_episodes_when_the_weight_is_on_an_unfinished_one():
    model = make_her_model(replay_buffer_kwargs={"estimator": RecordingEstimator()}).learn(10)
    with pytest.raises(RuntimeError, match="first episode"):
        model.replay_buffer.sample(8)
    buffer = model.learn(25, reset_num_timesteps=False).replay_buffer
    with patch("omegabuffer.Reweighter.draw", return_value=(np.full(64, 30), None)):
        assert buffer._sample_finished_slots(32).max() < 20


@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_hindsight_model_trains_and_resumes_and_its_estimator_reads_stored_rewards(tmp_path):
    options = {"learning_starts": 30, "replay_buffer_kwargs": {"estimator": RecordingEstimator()}}
    model = make_her_model(**options).learn(50, DiagnosticsCallback())
    model.save_replay_buffer(tmp_path / "rows")
    model.load_replay_buffer(tmp_path / "rows")
    buffer = model.learn(20, reset_num_timesteps=False).replay_buffer
    rewards = buffer.estimator.rows.outcome[:, 0]
    assert len(rewards) >= 40
    assert np.array_equal(rewards, buffer.rewards[: len(rewards), 0])
