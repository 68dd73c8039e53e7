import numpy as np
import pytest

from omegabuffer.agents.envs import make


@pytest.mark.parametrize(
    ("name", "episode", "angle"),
    [
        ("rotate", 40, np.pi / 2),
        ("rotate-fast", 20, np.pi),
        ("switch", 39, 0),
        ("switch", 40, 2.1),
        ("switch", 119, 4.2),
        ("switch", 120, 0),
        ("goal", 20, np.pi / 4),
    ],
)
def test_dynamics_and_reward_follow_hidden_angle(name, episode, angle):
    env = make(name)
    env.reset(seed=0)
    cos, sin = direction = np.array([np.cos(angle), np.sin(angle)])
    rotation = np.eye(2) if name == "goal" else np.array([[cos, -sin], [sin, cos]])
    goal = 0.6 * direction if name == "goal" else 0
    action = np.array([0.8, -0.3])
    noise = []
    for _ in range(500):
        before, info = env.reset(options={"episode": episode})
        after, reward, *_ = env.step(action)
        assert reward == pytest.approx(-np.linalg.norm(after - goal), abs=1e-6)
        if abs(before).max() < 0.8:
            noise.append(after - before - 0.15 * rotation @ action)
    assert info["task"] == pytest.approx(direction, abs=1e-6)
    assert len(noise) / 500 == pytest.approx(0.64, abs=0.07)
    assert np.mean(noise, axis=0) == pytest.approx([0, 0], abs=0.002)
    assert np.std(noise, axis=0) == pytest.approx([0.01, 0.01], rel=0.15)


def test_position_is_clipped_to_bounds():
    env = make("rotate")
    env.reset(seed=0)
    assert [env.step([1, -1])[0] for _ in range(25)][-1].tolist() == [1, -1]


def test_rendered_point_matches_position():
    env = make("goal", render_mode="rgb_array")
    position, _ = env.reset(seed=0)
    rows, columns = np.nonzero((env.render() == (0, 114, 178)).all(axis=-1))
    rendered_position = np.array([columns.mean() - 127.5, 127.5 - rows.mean()]) * 1.1 / 127.5
    assert rendered_position == pytest.approx(position, abs=0.01)
