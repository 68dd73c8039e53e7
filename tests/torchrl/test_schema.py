import pytest
import torch
from tensordict import TensorDict, tensorclass
from torchrl.data import TensorStorage

from omegabuffer.torchrl.inference import infer_schema
from synthetic import RecordingEstimator, get_weight_fraction, make_buffer, make_wind_rows


def test_bookkeeping_keys_are_not_features():
    paired_keys = [
        ("position",),
        ("sensors", "lidar"),
        ("done",),
        ("step_count",),
        ("episode_reward",),
        ("clock",),
    ]
    keys = [
        *paired_keys,
        *(("next", *key) for key in paired_keys),
        ("next", "reward"),
        ("action",),
        ("action_value",),
    ]
    keys += [("action_log_prob",), ("loc",), ("collector", "traj_ids"), ("task",)]
    features = infer_schema(TensorDict(dict.fromkeys(keys, torch.zeros(2))), None, ("clock",))
    assert features.inputs == (("action",), ("position",), ("sensors", "lidar"))
    assert features.targets == (("next", "reward"),)
    assert list(features.next_keys) == [("position",), ("sensors", "lidar")]


def make_vector_rows(sign):
    state, action = torch.randn(25, 3), torch.randn(25, 3)
    return {"obs": state, "actions": action, "next_obs": state + sign * action, "rewards": torch.zeros(25)}


def make_nested_rows(sign):
    current, action = {"arm": torch.randn(25, 2), "grip": torch.randn(25)}, torch.randn(25, 2)
    following = {"arm": current["arm"] + sign * action, "grip": current["grip"]}
    return {"observation": current, "action": action, "next": {"observation": following}}


def make_discrete_rows(sign):
    state, action = torch.randint(8, (25,)), torch.randint(2, (25,))
    return {"observation": state, "action": action, "next": {"observation": state + sign * (2 * action - 1)}}


def make_one_hot_rows(sign):
    action = torch.nn.functional.one_hot(torch.randint(2, (25,)), 2)
    outcome = {"observation": torch.randn(25, 2), "reward": sign * (action[:, :1] - 0.5)}
    return {"observation": torch.randn(25, 2), "action": action, "next": outcome}


def make_multi_agent_rows(sign):
    current = TensorDict(observation=torch.randn(25, 3, 2), action=torch.randn(25, 3, 1), batch_size=[25, 3])
    following = TensorDict(
        observation=current["observation"], reward=sign * current["action"], batch_size=[25, 3]
    )
    return {"agents": current, "next": {"agents": following}}


def make_pixel_rows(sign):
    left = torch.rand(25) < 0.5
    image = torch.zeros(25, 40, 40, 3, dtype=torch.uint8)
    image[left, :, :20] = image[~left, :, 20:] = 255
    outcome = {"pixels": image, "reward": sign * (left[:, None].float() - 0.5)}
    return {"pixels": image, "action": torch.randn(25, 1), "next": outcome}


@pytest.mark.parametrize(
    "make_rows",
    [
        make_vector_rows,
        make_nested_rows,
        make_discrete_rows,
        make_one_hot_rows,
        make_multi_agent_rows,
        make_pixel_rows,
    ],
)
def test_change_is_found_for_each_observation_type(make_rows):
    torch.manual_seed(0)
    done = (torch.arange(25) == 24)[:, None]
    writes = [TensorDict(make_rows(sign), [25]).set(("next", "done"), done) for sign in [1] * 12 + [-1] * 12]
    assert get_weight_fraction(make_buffer(writes), lambda t: t >= 12) > 0.85


@tensorclass
class Pose:
    position: torch.Tensor


ROWS = make_wind_rows([1] * 100, length=25)[0]
STATE, NEXT_STATE, ACTION = ROWS["observation"], ROWS["next", "observation"], ROWS["action"]
DONE, ZEROS, STEP = ROWS["next", "done"][:, 0], torch.zeros(100), torch.arange(100)
NEVER, GEAR = ZEROS.bool(), ZEROS.long()
DATASET = {"observations": STATE, "actions": ACTION}


def make_torchrl_layout(key, wrap=lambda value: value):
    return {key: wrap(STATE), "action": ACTION, "next": {key: wrap(NEXT_STATE), "done": DONE}}


LAYOUTS = {
    **{
        key: make_torchrl_layout(key)
        for key in ("sensor_value", "loc", "scale", "contact_mask", "y", "last_action")
    },
    **{
        f"nested {name}": make_torchrl_layout("observation", lambda value, name=name: {name: value})
        for name in ("loc", "lives", "target", "last_action")
    },
    "tensorclass": make_torchrl_layout("observation", lambda value: Pose(value, batch_size=[100])),
    "compact sensor_value": {"sensor_value": STATE, "action": ACTION, "next": {"done": DONE}},
    "delta": {"s": STATE, "action": ACTION, "next": {"delta": {"s": NEXT_STATE - STATE}, "done": DONE}},
    "robomimic": {"obs": {"q": STATE}, "next_obs": {"q": NEXT_STATE}, "actions": ACTION, "dones": DONE},
    "d4rl": DATASET | {"next_observations": NEXT_STATE, "terminals": NEVER, "timeouts": DONE},
    "compact d4rl": DATASET | {"terminals": NEVER, "timeouts": DONE, "infos/qpos": STATE},
    "minari": DATASET | {"terminations": NEVER, "truncations": DONE},
    "episode ids only": DATASET | {"episode": STEP // 25},
    "rlds": DATASET | {"is_first": STEP % 25 == 0, "is_last": DONE},
    "lerobot": {
        "observation.state": STATE,
        "action": ACTION,
        "episode_index": STEP // 25,
        "frame_index": STEP % 25,
        "timestamp": STEP % 25 / 30,
        "task_index": GEAR,
    },
}


@pytest.mark.parametrize("write_size", [100, 30])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_estimator_reads_the_same_transitions_in_each_layout(layout, write_size):
    rows = TensorDict(LAYOUTS[layout], [100])
    buffer = make_buffer(rows.split(write_size), estimator=RecordingEstimator())
    assert torch.equal(buffer[:]["episode"], STEP // 25)
    assert len(buffer.sample()) == 64
    keys, read = buffer.get_feature_keys(), buffer.estimator.rows
    assert len(keys["inputs"]) == 2 and len(keys["actions"]) == 1
    # Without next observations, the last row of an episode or of the storage repeats the previous one.
    mask = (~DONE & (STEP < 89))[: len(read.given)]
    assert mask.sum() >= 70
    torch.testing.assert_close(read.given[:, slice(*read.actions)][mask], ACTION[: len(mask)][mask])
    torch.testing.assert_close(read.outcome[mask], (NEXT_STATE - STATE)[: len(mask)][mask])


@pytest.mark.parametrize("next_values", [{}, {"delta": {"observation": (NEXT_STATE - STATE).half()}}])
def test_integer_observation_does_not_hide_a_missing_next_observation(next_values):
    rows = {
        "observation": STATE,
        "gear": GEAR,
        "action": ACTION,
        "next": {"gear": GEAR, "done": DONE} | next_values,
    }
    outcome = make_buffer([TensorDict(rows, [100])], estimator=RecordingEstimator()).estimator.rows.outcome
    changing_columns = outcome[:, outcome.any(0)].float()
    torch.testing.assert_close(changing_columns[~DONE], (NEXT_STATE - STATE)[~DONE], atol=0.01, rtol=0)


@tensorclass
class Transition:
    obs: torch.Tensor
    action: torch.Tensor
    next_obs: torch.Tensor


def test_tensorclass_rows_are_stored_as_tensordicts():
    rows = Transition(STATE, ACTION, NEXT_STATE, batch_size=[100])
    buffer = make_buffer([rows[:99]], estimator=RecordingEstimator())
    buffer.add(rows[99])
    assert torch.equal(buffer[:]["next_obs"], NEXT_STATE)
    assert buffer.get_feature_keys()["outcomes"] == ["next_obs"]


def test_get_feature_keys_lists_every_tensor():
    with pytest.raises(RuntimeError, match="first rows"):
        make_buffer().get_feature_keys()
    assert make_buffer([ROWS], estimator=RecordingEstimator()).get_feature_keys() == {
        "inputs": ["action", "observation"],
        "actions": ["action"],
        "outcomes": [("next", "reward"), ("next", "observation")],
        "next_from_following_row": [],
        "episode_markers": [("next", "done"), ("collector", "traj_ids")],
        "ignored": [("info", "counter"), ("info", "step"), "wind"],
    }


def test_actions_without_an_outcome_are_rejected_with_their_keys():
    rows, buffer = TensorDict(DATASET | {"s_prime": NEXT_STATE}, [100]), make_buffer()
    with pytest.raises(ValueError, match=r"'actions'.*'observations', 's_prime'"):
        buffer.extend(rows)
    with pytest.raises(ValueError, match="no outcome"):
        make_buffer(storage=TensorStorage(rows))
    with pytest.raises(ValueError, match="no outcome"):
        make_buffer([rows], transform=lambda batch: batch)
    buffer.extend(ROWS)
    assert len(buffer) == 100


@pytest.mark.parametrize(
    ("layout", "is_refitted"),
    [
        (LAYOUTS["y"], False),
        (DATASET | {"rewards": ZEROS}, False),
        (LAYOUTS["sensor_value"], True),
        (LAYOUTS["robomimic"], True),
        (LAYOUTS["last_action"], True),
        ({"x": STATE, "y": ZEROS, "timestamp": ZEROS}, True),
    ],
)
def test_version_2_estimator_is_refitted_only_if_its_features_changed(layout, is_refitted):
    buffer = make_buffer([TensorDict(layout, [100])], estimator=RecordingEstimator())
    state, restored = buffer.state_dict(), make_buffer(estimator=RecordingEstimator())
    del state["_omegabuffer"]["tracker"]["schema"]
    restored.load_state_dict(state)
    assert torch.equal(restored.omega(), buffer.omega())
    assert hasattr(restored.estimator, "rows") == is_refitted
