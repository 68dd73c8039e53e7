import math
import threading

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, RandomSampler, SamplerWithoutReplacement

from omegabuffer.estimators import PredictiveEstimator
from synthetic import get_weight_fraction, make_buffer, make_episode, make_episodes, make_reversal_episodes


@pytest.mark.parametrize("write_size", [1, 25, 1000, 5250])
def test_weight_concentrates_on_all_occurrences_of_the_current_regime(write_size):
    rows = torch.cat(make_episodes([2.1 * (i // 30 % 3) for i in range(210)]))
    buffer = make_buffer(rows.split(write_size))
    assert get_weight_fraction(buffer, lambda t: t // 30 % 3 == 0) >= 0.85
    assert get_weight_fraction(buffer, lambda t: (t // 30 % 3 == 0) & (t < 180)) >= 0.4
    sampled = buffer.sample()["episode"]
    assert (sampled // 30 % 3 == 0).float().mean() >= 0.85


def test_stationary_noise_keeps_a_high_effective_sample_size():
    generator = torch.Generator().manual_seed(0)
    state, action, next_state, reward = torch.randn(6000, 60, generator=generator).split([27, 5, 27, 1], 1)
    outcome = {"observation": next_state, "reward": reward, "done": (torch.arange(6000) % 50 == 49)[:, None]}
    rows = TensorDict(observation=state, action=action, next=outcome, batch_size=6000)
    assert make_buffer(rows.split(50)).diagnostics()["effective_share"] > 0.9


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_weights_are_uniform_before_the_estimator_is_trained(preset):
    batch = make_buffer([make_episode()], preset=preset).sample()
    assert (batch["omega"] == 1).all()
    assert (batch["priority_weight"] == 1).all()


def test_samples_are_proportional_to_omega_and_loss_weights_are_one():
    buffer = make_buffer(make_episodes([0.05 * i for i in range(40)]), batch_size=200_000)
    batch, omega = buffer.sample(), buffer.omega()
    assert omega.mean() == pytest.approx(1)
    assert omega.std() > 0.5
    assert torch.allclose(batch["index"].bincount(minlength=1000) / 200, omega, atol=0.08, rtol=0.2)
    assert torch.equal(batch["omega"], omega[batch["index"]])
    assert (batch["priority_weight"] == 1).all()


def test_omega_is_a_loss_weight_for_a_sampler_without_replacement():
    buffer = make_buffer(make_reversal_episodes(), sampler=SamplerWithoutReplacement(), batch_size=600)
    batch = buffer.sample()
    old = batch["episode"] < 12
    assert old.float().mean() == pytest.approx(0.5, abs=0.05)
    assert torch.equal(batch["priority_weight"], batch["omega"])
    assert batch["omega"].mean() == pytest.approx(1, abs=0.1)
    assert batch["omega"][old].mean() < 0.1


def test_paper_preset_samples_uniformly_and_weights_the_loss():
    batch = make_buffer(make_reversal_episodes(), preset="paper", batch_size=4000).sample()
    assert (batch["episode"] < 12).float().mean() == pytest.approx(0.5, abs=0.05)
    assert torch.equal(batch["priority_weight"], batch["omega"])
    assert 0 < batch["omega"].min() < batch["omega"].max() == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_weights_are_independent_of_grad_and_autocast_modes(mode):
    writes = make_reversal_episodes()
    with mode():
        buffer = make_buffer(writes)
        buffer.sample()
    assert torch.equal(buffer.omega(), make_buffer(writes).omega())


@pytest.mark.parametrize(("scale", "offset"), [(1e-12, 0), (1e30, 0), (1, 1e9)])
def test_change_is_found_at_any_scale_and_offset(scale, offset):
    writes = make_reversal_episodes()
    for rows in writes:
        for key in ("observation", ("next", "observation"), ("next", "reward")):
            rows[key] = rows[key].double() * scale + offset
    assert get_weight_fraction(make_buffer(writes), lambda t: t >= 12) > 0.9


def test_change_is_found_with_constant_columns_and_outliers():
    writes = make_reversal_episodes()
    for rows in writes:
        rows["action"] = torch.cat([rows["action"], torch.full((25, 1), 7.0)], 1)
        rows["next", "reward"].zero_()
    writes[8]["observation"][3] = 3e38
    writes[8]["next", "observation"][3] = -3e38
    assert get_weight_fraction(make_buffer(writes), lambda t: t >= 12) > 0.9


def test_change_is_found_in_one_step_episodes():
    buffer = make_buffer(torch.cat(make_episodes([0.0] * 300 + [math.pi] * 300, steps=1)).split(10))
    assert get_weight_fraction(buffer, lambda t: t >= 300) > 0.9


@pytest.mark.parametrize("start", [-50.0, 1.8e9])
def test_time_key_sorts_the_rows_of_a_write(start):
    rows = torch.cat(make_reversal_episodes(20)).set(
        "clock", start + torch.arange(1000, dtype=torch.float64) / 10
    )
    buffer = make_buffer(
        [rows[torch.randperm(1000, generator=torch.Generator().manual_seed(0))]], time_key="clock"
    )
    assert buffer.omega()[buffer[:]["clock"] >= start + 50].sum() > 0.9 * 1000


def test_feature_keys_restrict_the_estimator_inputs():
    reward_only = make_buffer(make_reversal_episodes(), feature_keys=[("next", "reward"), ("next", "done")])
    assert reward_only.diagnostics()["effective_share"] > 0.9


def test_extend_preserves_inputs_gradients_thread_count_and_global_rng():
    parameter = torch.ones(2, requires_grad=True)
    writes = [rows.set("action", rows["action"] * parameter).lock_() for rows in make_reversal_episodes(4)]
    originals = [rows.clone() for rows in writes]
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    batch = make_buffer(writes).sample()
    assert torch.equal(state, torch.get_rng_state())
    assert torch.get_num_threads() == threads
    assert parameter.grad is None
    assert not batch["action"].requires_grad
    for rows, original in zip(writes, originals, strict=True):
        assert set(rows.keys(True)) == set(original.keys(True))
        assert (rows == original).all()


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_generator_makes_samples_reproducible(preset):
    first, second = (make_buffer(make_reversal_episodes(6), preset=preset).sample() for _ in range(2))
    assert (first == second).all()


def test_extend_and_sample_read_a_bounded_row_count(monkeypatch):
    buffer = make_buffer([torch.cat(make_episodes([0] * 8)).repeat(500)], storage=LazyTensorStorage(100_000))
    history, sizes = buffer._sync.reweighter.history, []
    read = history._read
    monkeypatch.setattr(history, "_read", lambda slots: sizes.append(len(slots)) or read(slots))
    for rows in make_episodes([0] * 10):
        sizes.clear()
        buffer.extend(rows)
        buffer.sample()
        assert 0 < sum(sizes) < 8000


def test_concurrent_writer_and_reader_threads():
    buffer = make_buffer([make_episode()], storage=LazyTensorStorage(600))
    writer = threading.Thread(target=lambda: [buffer.extend(rows) for rows in make_reversal_episodes(12)])
    writer.start()
    while writer.is_alive():
        assert buffer.sample()["omega"].isfinite().all()
    assert buffer.write_count == 625
    assert get_weight_fraction(buffer, lambda t: t > 12) > 0.9


def test_diagnostics_are_builtin_types_and_show_recurrence():
    assert make_buffer().diagnostics()["effective_rows"] == 0
    buffer = make_buffer(make_episodes([math.pi * (i // 20 % 2) for i in range(60)]))
    diagnostics = buffer.diagnostics()
    assert {type(value) for value in diagnostics.values()} == {float, list}
    assert diagnostics["times"] == list(range(60))
    assert diagnostics["drift_evidence"] > 1
    assert diagnostics["changes"] == [20, 40]
    assert diagnostics["effective_rows"] == pytest.approx(
        1500**2 / buffer.omega().square().sum().item(), rel=1e-3
    )
    _, similarity = buffer.resemblance()
    assert similarity[:20, 40:].mean() > 0.5 > 0.05 > similarity[:20, 20:40].mean()


def make_invalid_rows(defect):
    rows = make_episode(seed=99)
    if defect == "missing":
        return rows.exclude("action")
    if defect == "shape":
        return rows.set("action", torch.zeros(25, 3))
    if defect == "other shape":
        return rows.set(("next", "terminated"), torch.zeros(25, 2, dtype=torch.bool))
    rows["next", "reward"][3] = float(defect)
    return rows


@pytest.mark.parametrize(
    ("defect", "message"),
    [
        ("missing", "lack 'action'"),
        ("shape", r"'action' has shape \[3\].*had \[2\]"),
        ("other shape", "terminated.* has shape"),
        ("nan", "reward.*NaN"),
        ("-inf", "reward.*infinite"),
    ],
)
def test_invalid_rows_are_rejected_without_side_effects(defect, message):
    writes = torch.cat(make_reversal_episodes(4)).split(60)
    buffer = make_buffer(writes[:2])
    for write, rows in (
        (buffer.extend, make_invalid_rows(defect)),
        (buffer.add, make_invalid_rows(defect)[3]),
    ):
        with pytest.raises((KeyError, ValueError), match=message):
            write(rows)
    for rows in writes[2:]:
        buffer.extend(rows)
    reference = make_buffer(writes)
    assert (buffer[:] == reference[:]).all()
    assert (buffer.sample() == reference.sample()).all()


@pytest.mark.parametrize(
    ("timestamps", "message"),
    [
        (None, "no tensor"),
        ("noon", "no tensor"),
        (torch.zeros(25, 2), "shape"),
        (torch.full((25,), math.nan), "NaN"),
    ],
)
def test_invalid_time_key_is_rejected(timestamps, message):
    rows, buffer = make_episode(), make_buffer(time_key="clock")
    if timestamps is not None:
        rows["clock"] = timestamps
    with pytest.raises((KeyError, ValueError), match=message):
        buffer.extend(rows)
    assert len(buffer) == 0


@pytest.mark.parametrize("options", [{}, {"sampler": RandomSampler}])
def test_sampling_an_empty_buffer_raises(options):
    with pytest.raises(RuntimeError, match=r"empty buffer.*extend"):
        make_buffer(**options).sample()


def test_invalid_arguments_are_rejected():
    with pytest.raises(ValueError, match="'default' or 'paper'"):
        make_buffer(preset="best")
    with pytest.raises(ValueError, match="PaperEstimator"):
        make_buffer(preset="paper", estimator=PredictiveEstimator())
    with pytest.raises(KeyError, match=r"'obs'.*'observation'"):
        make_buffer([make_episode()], feature_keys=["obs"])
    with pytest.raises(TypeError, match="TensorDicts"):
        make_buffer([torch.zeros(3)])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("storage_device", "estimator_device"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")]
)
def test_storage_and_estimator_on_cuda(storage_device, estimator_device, tmp_path):
    storage, estimator = (
        LazyTensorStorage(1000, device=storage_device),
        PredictiveEstimator(device=estimator_device),
    )
    buffer = make_buffer(make_reversal_episodes(), storage=storage, estimator=estimator)
    assert buffer.sample()["omega"].device.type == storage_device
    buffer.dumps(tmp_path)
    on_cpu = make_buffer(storage=LazyTensorStorage(1000))
    on_cpu.loads(tmp_path)
    assert get_weight_fraction(on_cpu, lambda t: t >= 12) > 0.9
