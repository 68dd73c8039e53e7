import shutil

import mujoco
import numpy as np
import pytest

from omegabuffer.agents.envs import make

HOLD_ACTION = np.array([0, -1, 2 / 3] * 3)
SEQUENTIAL_VALVES = {"valves": range(10), "period": 1}
parametrize_valves = pytest.mark.parametrize("valve", range(10))


@pytest.fixture(scope="module")
def built_in():
    return make("dclaw", **SEQUENTIAL_VALVES)


@pytest.fixture(scope="module")
def published(shared):
    return make("dclaw", model_dir=shared / "dclaw", **SEQUENTIAL_VALVES)


def run_episode(env, valve, actions):
    env.reset(options={"episode": valve})
    return sum(env.step(action)[1] for action in actions)


def sample_random_returns(env, valve, episodes):
    actions = np.random.default_rng(valve).uniform(-1, 1, (episodes, 40, 9))
    return np.array([run_episode(env, valve, episode) for episode in actions])


def measure_torque_response(env, valve):
    env.reset(options={"episode": valve})
    env.data.qfrc_applied[-1] = 0.1
    for _ in range(10):
        env.step(HOLD_ACTION)
    return env.data.qpos[-1]


@parametrize_valves
def test_published_reference_values(built_in, valve):
    observation, _ = built_in.reset(options={"episode": valve})
    assert observation == pytest.approx([0, -np.pi / 3, np.pi / 3] * 3 + [0] * 9 + [1, 0, np.pi])
    mujoco.mj_forward(built_in.model, built_in.data)
    assert built_in.data.ncon == 0
    assert run_episode(built_in, valve, [HOLD_ACTION] * 40) == pytest.approx(-628.8, abs=0.05)
    assert 0.97 <= round(measure_torque_response(built_in, valve), 2) <= 0.99
    # Contacts are chaotic, so episodes differ between CPUs: allow for sampling error.
    returns = sample_random_returns(built_in, valve, 50)
    margin = 1.96 * returns.std() / np.sqrt(50)
    assert -842 - margin <= returns.mean() <= -707 + margin


@pytest.mark.parametrize(
    ("angle", "error", "bonus"),
    [(1, np.pi - 1, 0), (-1, 1 - np.pi, 0), (np.pi + 0.2, -0.2, 10), (0.05 - np.pi, -0.05, 60)],
)
def test_reward_near_target(built_in, angle, error, bonus):
    built_in.reset(options={"episode": 0})
    built_in.data.qpos[-1] = angle
    observation, reward, _, _, info = built_in.step(HOLD_ACTION)
    assert observation[18:] == pytest.approx([np.cos(angle), np.sin(angle), error])
    assert reward == pytest.approx(bonus - 5 * abs(error), abs=0.02)
    assert info["is_success"] == (bonus == 60)


def test_joint_targets_are_rate_limited(built_in):
    before, _ = built_in.reset()
    built_in.step(np.ones(9))
    assert built_in.data.ctrl == pytest.approx(before[:9] + 0.1 * np.pi)


@pytest.mark.parametrize(("name", "period"), [("dclaw", 2), ("dclaw-slow", 215)])
def test_valve_order_is_shuffled_and_periodic(name, period):
    env = make(name)
    valves = [env.reset()[1]["task"].argmax() for _ in range(20 * period)]
    order = valves[: 10 * period : period]
    assert order != sorted(order) == list(range(10))
    assert valves == np.repeat(order * 2, period).tolist()


def test_scenery_does_not_affect_dynamics(built_in):
    rendered = make("dclaw", render_mode="rgb_array", **SEQUENTIAL_VALVES)
    assert sample_random_returns(rendered, 7, 2) == pytest.approx(sample_random_returns(built_in, 7, 2))


def test_invalid_model_dir_error_names_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"valve0\.xml"):
        make("dclaw", model_dir=tmp_path)
    (tmp_path / "valve3.xml").write_text("<mujoco/>")
    with pytest.raises(ValueError, match=r"valve3\.xml.*nine actuators"):
        make("dclaw", model_dir=tmp_path, valves=[3])


def test_original_margins_do_not_jam_loaded_valve(shared, tmp_path):
    directory = shutil.copytree(shared / "dclaw", tmp_path / "models", copy_function=shutil.copyfile)
    for path in directory.glob("*.xml"):
        lines = [line for line in path.read_text().splitlines() if "<exclude" not in line]
        path.write_text("\n".join(lines).replace('margin="0.00025"', 'margin="0.0005"'))
    assert measure_torque_response(make("dclaw", model_dir=directory, valves=[7]), 0) == pytest.approx(
        0.98, abs=0.01
    )


def test_hand_kinematics_match_published_model(built_in, published):
    for env in (built_in, published):
        env.reset(options={"episode": 0})
    for pose in np.random.default_rng(0).uniform(*published.model.jnt_range.T, (200, 10)):
        for env in (built_in, published):
            env.data.qpos = pose
            mujoco.mj_forward(env.model, env.data)
        for finger, site in enumerate(["FFtip", "MFtip", "THtip"]):
            link = built_in.data.body(f"finger{finger}_link2")
            tip = link.xpos + link.xmat.reshape(3, 3) @ [0, 0, 0.076]
            assert np.linalg.norm(tip - published.data.site(site).xpos) < 1e-3
        assert built_in.data.qfrc_bias == pytest.approx(published.data.qfrc_bias, abs=1e-6)


def compute_support_function(env, valve):
    """Returns the support function of each colliding valve geom, in 1,260 directions."""
    env.reset(options={"episode": valve})
    model, data = env.model, env.data
    mujoco.mj_forward(model, data)
    azimuth, elevation = (grid.ravel() for grid in np.radians(np.mgrid[0:360:2, 0:91:15]))
    directions = np.array(
        [np.cos(azimuth) * np.cos(elevation), np.sin(azimuth) * np.cos(elevation), np.sin(elevation)]
    )
    supports = []
    for geom in np.flatnonzero((model.geom_bodyid == model.body("valve").id) & (model.geom_contype > 0)):
        radius, half_length, _ = model.geom_size[geom]
        if model.geom_type[geom] == mujoco.mjtGeom.mjGEOM_CYLINDER:
            continue  # The stem of valves 3 and 4, under their prongs.
        if model.geom_type[geom] == mujoco.mjtGeom.mjGEOM_MESH:
            mesh = model.mesh(model.geom_dataid[geom])
            points, radius = model.mesh_vert[mesh.vertadr[0] :][: mesh.vertnum[0]], 0
        else:
            points = np.array([[0, 0, half_length], [0, 0, -half_length]])
        points = data.geom_xpos[geom] + points @ data.geom_xmat[geom].reshape(3, 3).T
        supports.append((points @ directions).max(axis=0) + radius)
    return np.array(supports)


@parametrize_valves
def test_valve_geometry_matches_published_model(built_in, published, valve):
    actual, expected = compute_support_function(built_in, valve), compute_support_function(published, valve)
    assert actual.shape == expected.shape
    differences = abs(actual[:, None] - expected).max(axis=-1)
    assert differences.min(axis=0).max() < 2e-3
    assert built_in.model.dof_M0 == pytest.approx(published.model.dof_M0, rel=0.01)


def test_random_returns_match_published_model(built_in, published):
    differences = np.ravel(
        [sample_random_returns(built_in, v, 10) - sample_random_returns(published, v, 10) for v in range(10)]
    )
    assert abs(differences.mean()) < 1.96 * differences.std() / np.sqrt(len(differences))


@parametrize_valves
def test_scripted_gaits_match_published_model(built_in, published, valve):
    final_angles = []
    for steps in (8, 10, 12):
        phases = 2 * np.pi * np.arange(40) / steps
        for direction, middle, tip in [(1, -0.5, 0.5), (-1, -0.4, 0.3)]:
            actions = np.tile(np.c_[direction * np.sin(phases), middle + 0.4 * np.cos(phases), [tip] * 40], 3)
            for env in (built_in, published):
                run_episode(env, valve, actions)
            final_angles.append((built_in.data.qpos[-1], published.data.qpos[-1]))
    actual, expected = np.transpose(final_angles)
    assert abs(expected).max() > np.pi
    assert abs(actual - expected).mean() < 0.1 * abs(expected).mean()
