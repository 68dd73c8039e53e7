"""`Recording` compared with eager execution."""

import copy
import itertools
import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from omegabuffer.agents.recording import Recording


def assign_slices(x):
    y = torch.zeros_like(x)
    y[0] += x[1]
    y[:, 1] = 3
    return y.add_(torch.tensor(2.0).mul_(3))


def reshape_in_place(x):
    y = x * 2
    z = y + 1
    return y.t_().unsqueeze_(0) @ z


REPLAYED = {
    "arithmetic": lambda x: (
        1 - x,
        2 / x,
        -x,
        x**2,
        x**3,
        2**x,
        x**1,
        x // 0.3,
        x % 0.3,
        x.sub(x[0], alpha=3),
    ),
    "reductions": lambda x: (
        x.sum(),
        x.sum(0),
        x.sum(-1, keepdim=True),
        x.mean(),
        x.std(1),
        x.norm(),
        *x.max(0),
    ),
    "shapes": lambda x: (
        x.mT.reshape(-1),
        x.repeat(2, 1),
        torch.stack([x, x.T]),
        x.flip(0),
        x.T.clone(),
        x[:0] + 1,
    ),
    "products": lambda x: (
        x @ x[0],
        x[:, :1] @ x[:1],
        torch.addmm(x, x, x, beta=2),
        torch.einsum("ij,kj->ik", x, x),
    ),
    "logic": lambda x: (
        torch.where(x > 0, x, 0),
        x.masked_fill(x < 0, 7),
        (x > 0) * x,
        (x > 0).sum(0),
        x * True,
    ),
    "dtypes": lambda x: (
        x.double() + 1,
        x.long() / 2,
        x.long() + 0.5,
        x.half() * 2,
        torch.fft.fft(x).conj() * 2,
    ),
    "indexing": lambda x: (x[x.argmax(0)], x.gather(1, x.argsort(1)), *x.topk(2), x[[0, 2]], x.cumsum(0)),
    "limits": lambda x: (x.clamp(-1, 1), x.clamp(min=x[0]), x.clone().clamp_(max=0), x.log(), x.softmax(1)),
    "overlap": lambda x: x.clone().add_(x.T).mul_(x[0]).copy_(x[1]).pow_(2),
    "random": lambda x: (
        x + torch.randn_like(x),
        torch.rand(3),
        functional.dropout(x),
        torch.empty(2).normal_(),
    ),
    "distribution": lambda x: torch.distributions.Normal(x, x.exp(), validate_args=False).log_prob(x * 2),
    "assigns": assign_slices,
    "reshapes in place": reshape_in_place,
}
EAGER_ONLY = {
    "changes its argument": lambda x: x.mul_(2).sum(),
    "sets the seed": lambda x: (
        x + torch.rand(1, generator=torch.manual_seed(7)) + torch.manual_seed(8).initial_seed()
    ),
    "item": lambda x: x * x.sum().item(),
    "branch": lambda x: x.sin() if x[0, 0] > 0 else x.cos(),
    "mask": lambda x: x[x > 0].mean(),
    "nonzero": lambda x: (x > 0).nonzero(),
    "list": lambda x: torch.tensor(x.tolist()),
    "list of tensors": lambda x: torch.tensor([x[0, 0], x[1, 1]]),
    "numpy": lambda x: torch.from_numpy(x.numpy() * 2),
    "sparse": lambda x: x.to_sparse() @ x,
}


@pytest.mark.parametrize("size", [3, 70])
@pytest.mark.parametrize("name", REPLAYED | EAGER_ONLY)
def test_recording_matches_eager(name, size, caplog):
    function, calls = (REPLAYED | EAGER_ONLY)[name], itertools.count()
    recording = Recording(lambda x: (next(calls), function(x))[1])
    for seed in range(5):
        x = torch.randn(size, size, generator=torch.Generator().manual_seed(seed))
        results = []
        for candidate, argument in ((function, x.clone()), (recording, x.clone())):
            torch.manual_seed(seed)
            results.append((candidate(argument), argument))
        torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4, equal_nan=True)
    assert (next(calls), len(caplog.records)) == ((2, 0) if name in REPLAYED else (5, 1))


class Recurrent(nn.Module):
    def __init__(self, layer_class):
        super().__init__()
        self.layer = layer_class(6, 6)

    def forward(self, x):
        return self.layer(x)[0]


LAYERS = {
    "normalisation": lambda: nn.Sequential(nn.BatchNorm1d(4), nn.LayerNorm(6), nn.Dropout(0.3), nn.GELU()),
    "convolution": lambda: nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.SiLU(), nn.MaxPool1d(2)),
    "attention": lambda: nn.TransformerEncoderLayer(6, 2, 8, batch_first=True),
    "gru": lambda: Recurrent(nn.GRU),
    "lstm": lambda: Recurrent(nn.LSTM),
}


OPTIMISERS = {
    "sgd": partial(torch.optim.SGD, lr=0.1),
    "momentum": partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    "nesterov": partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1, foreach=True),
    "fused sgd": partial(torch.optim.SGD, lr=0.1, momentum=0.9, fused=True),
    "adam": partial(torch.optim.Adam, lr=1e-2, eps=1e-3),
    "fused adam": partial(torch.optim.Adam, lr=1e-2, eps=1e-3, fused=True),
    "fused adamw": partial(torch.optim.AdamW, lr=1e-2, eps=1e-3, amsgrad=True, fused=True),
    "rmsprop": partial(torch.optim.RMSprop, eps=1e-2, momentum=0.5, centered=True),
    "adagrad": partial(torch.optim.Adagrad, eps=1e-2, lr_decay=0.1),
    "adadelta": torch.optim.Adadelta,
    "nadam": partial(torch.optim.NAdam, eps=1e-3),
    "asgd": torch.optim.ASGD,
}
# Each is applied to (model, optimiser) between two calls.
EVENTS = {
    "share_memory": lambda model, _: model.share_memory(),
    "to": lambda model, _: model.double().float(),
    "eval": lambda model, _: model.train(not model.training),
    "zero_grad": lambda model, _: model.zero_grad(),
    "reload": lambda _, optimiser: optimiser.load_state_dict(copy.deepcopy(optimiser.state_dict())),
    "reset": lambda _, optimiser: optimiser.state.update({key: {} for key in optimiser.state}),
    "learning rate": lambda _, optimiser: optimiser.param_groups[0].update(lr=0.003),
    "freeze": lambda model, _: model[0].bias.requires_grad_(False),
    "hook": lambda model, _: model[0].register_forward_hook(lambda *arguments: 2 * arguments[-1]),
}


@pytest.mark.parametrize("seed", range(3 * len(OPTIMISERS)))
def test_recorded_training_matches_eager(seed):
    """A property test over optimisers, modules, gradient handling, batch sizes and changes between calls."""
    rng = random.Random(seed)
    optimiser_name = list(OPTIMISERS)[seed % len(OPTIMISERS)]
    layer_name, zero_grad_mode = rng.choice(list(LAYERS)), rng.choice(["none", "none", "zero", "accumulate"])
    event_names = [name for name in EVENTS if (name, optimiser_name) != ("reset", "adagrad")]
    events = {index: rng.choice(event_names) for index in (4, 8)}
    row_counts = [8] * 10 + rng.choices([8, 5], k=3)

    def train_model(wrap):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(6, 6), LAYERS[layer_name]())
        optimiser = OPTIMISERS[optimiser_name](model.parameters())

        @wrap
        def run_step(x):
            if zero_grad_mode != "accumulate":
                optimiser.zero_grad(set_to_none=zero_grad_mode == "none")
            loss = functional.smooth_l1_loss(model(x).mean(-1), x.sum(-1))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimiser.step()
            return loss.detach()

        losses = []
        for index, row_count in enumerate(row_counts):
            if index in events:
                EVENTS[events[index]](model, optimiser)
            losses.append(run_step(torch.randn(row_count, 4, 6)))
        gradients = [parameter.grad for parameter in model.parameters()]
        return losses, model.state_dict(), gradients, torch.rand(1)

    torch.testing.assert_close(train_model(Recording), train_model(lambda step: step), atol=1e-4, rtol=1e-4)


def swap_tensors(state, x):
    state.first, state.second = state.second, state.first
    return state.first + x


def delay_update(state, x):
    state.count += 1
    return state.first.add_(x * (state.count % 5 == 0)).clone()


def assign_data(state, x):
    state.first.data = 0.5 * state.first.data + x
    return state.first.clone()


def return_previous_argument(state, x):
    previous, state.first = state.first, x
    return previous + 0


def checkpoint_dropout(state, x):
    state.network.zero_grad()
    checkpoint(state.network, x, use_reentrant=False).sum().backward()
    return state.network[0].weight.grad


def fork_generator(state, x):
    with torch.random.fork_rng():
        return x + torch.rand(3)


def transpose_state(state, x):
    return state.matrix.t_() @ x


STATEFUL = {
    "swap": swap_tensors,
    "counter": delay_update,
    "data": assign_data,
    "previous argument": return_previous_argument,
    "checkpoint": checkpoint_dropout,
    "fork_rng": fork_generator,
    "transpose": transpose_state,
    "list": lambda state, x: state.log.append(x.sum()) or x * (len(state.log) > 6),
    "python random": lambda state, x: x * (random.random() < 0.3),
    "numpy generator": lambda state, x: x * bool(state.rng.random() < 0.3),
    "numpy noise": lambda state, x: x + torch.from_numpy(state.rng.random(3, np.float32)),
    "numpy copy": lambda state, x: torch.tensor(state.array) + torch.from_numpy(state.array).add_(x),
    "reseeded generator": lambda state, x: x + torch.rand(3, generator=state.generator.manual_seed(1)),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_function_with_python_state_falls_back_to_eager_and_logs_once(name, caplog):
    def collect_results(wrap):
        torch.manual_seed(0)
        random.seed(0)
        state = SimpleNamespace(
            first=torch.zeros(3), second=torch.ones(3), matrix=torch.rand(3, 3), count=0, log=[]
        )
        state.network = nn.Sequential(nn.Linear(3, 16), nn.Dropout(0.5))
        state.rng, state.generator = np.random.default_rng(0), torch.Generator()
        state.array = np.zeros(3, np.float32)
        function = wrap(partial(STATEFUL[name], state))
        return [function(torch.randn(3)) for _ in range(12)], state.log, state.array

    torch.testing.assert_close(collect_results(Recording), collect_results(lambda function: function))
    (record,) = caplog.records
    assert "as eager PyTorch" in record.getMessage()


def test_alternating_shapes_are_replayed_and_set_gradients():
    network, calls = nn.Linear(3, 1), itertools.count()

    @Recording
    def compute_gradients(x):
        next(calls)
        network.zero_grad()
        network(x).sum().backward()

    for row_count in [2, 5] * 8:
        compute_gradients(torch.ones(row_count, 3))
        assert network.weight.grad.tolist() == [[row_count] * 3]
        assert network.bias.grad.tolist() == [row_count]
        network.bias.grad.mul_(7)
    assert next(calls) <= 5


@pytest.mark.parametrize("name", ["closure", "slots", "class", "array", "unused module", "resize"])
def test_state_changed_between_calls_is_detected(name, caplog):
    class Options:
        __slots__ = ("scale",)
        offset = 0

    options, array, weight, model = Options(), np.zeros(1), torch.ones(3), nn.Sequential(nn.Linear(1, 1))
    options.scale, model[0].offset, variable = 1, 0, 0

    def compute_total():
        return weight.sum() * options.scale + options.offset + array[0] + model[0].offset + variable

    recording = Recording(compute_total)
    assert [recording().item() for _ in range(3)] == [3] * 3
    variable = int(name == "closure")
    {
        "closure": lambda: None,
        "slots": lambda: setattr(options, "scale", 2),
        "class": lambda: setattr(Options, "offset", 1),
        "array": lambda: array.fill(1),
        "unused module": lambda: setattr(model[0], "offset", 1),
        "resize": lambda: weight.resize_(2),
    }[name]()
    assert [recording().item() for _ in range(3)] == [compute_total().item()] * 3 != [3] * 3
    assert not caplog.records


def test_arguments_that_share_memory_stay_aliases():
    x = torch.ones(2)
    assert Recording(lambda first, second: first.add_(1) + second)(x, x).tolist() == [4, 4]


def test_replay_reads_current_tensor_values():
    weight = torch.ones(2)
    recording = Recording(lambda: (1 - weight).sum())
    assert [recording() for _ in range(3)] == [0] * 3
    weight.fill_(3)
    assert recording() == -4


def test_result_that_requires_grad_is_differentiable():
    weight = torch.ones(2, requires_grad=True)
    recording = Recording(lambda x: (weight * x).sum())
    for value in (2.0, 3.0):
        assert torch.autograd.grad(recording(torch.tensor(value)), weight)[0].tolist() == [value] * 2


def test_deepcopy_reads_its_own_tensors():
    original = Recording(nn.Linear(1, 1).requires_grad_(False))
    before = original(torch.zeros(1)).item()
    duplicate = copy.deepcopy(original)
    duplicate.function.bias += 1
    assert duplicate(torch.zeros(1)).item() == pytest.approx(before + 1)
    assert original(torch.zeros(1)).item() == before
