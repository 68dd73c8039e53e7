import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal

from omegabuffer.changes import BayesianNetwork, Fit, Method, WordMeanings
from omegabuffer.changes.words import WordModel

FAST_FIT = Fit(steps=40, lr=0.3, samples=2)


def round_trip_state(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def make_classifier(method, has_hidden_layer=True):
    torch.manual_seed(0)
    module = (
        nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2)) if has_hidden_layer else nn.Linear(2, 2)
    )
    return BayesianNetwork(module, method=method, prior_std=0.5 if has_hidden_layer else 3, fit=FAST_FIT)


def generate_batches(flips):
    generator = torch.Generator().manual_seed(1)
    for flip in flips:
        x = torch.randn(128, 2, generator=generator)
        yield x, ((x[:, 0] > 0) ^ flip).long()


@pytest.mark.parametrize("method", [Method.vcl(), Method.laplace()])
def test_one_weight_matches_the_exact_posterior_and_evidence(method):
    generator = torch.Generator().manual_seed(0)
    x = torch.ones(40, 1)
    y = 0.7 + torch.randn(40, 1, generator=generator)
    module = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(module.weight)
    fit = Fit(steps=600, lr=0.05, samples=100)
    network = BayesianNetwork(
        module, method=method, likelihood=lambda mean: Normal(mean, 1.0), prior_std=1, fit=fit
    )
    network.update(x, y)
    posterior = network.segments()[0].posterior
    assert posterior.mean.item() == pytest.approx(y.sum().item() / 41, abs=0.03)
    assert posterior.precision.item() == pytest.approx(41, rel=0.25)
    marginal = torch.distributions.MultivariateNormal(torch.zeros(40), torch.eye(40) + 1)
    assert network.search.beam[0].score == pytest.approx(marginal.log_prob(y[:, 0]).item(), abs=0.3)
    assert module.weight.item() == 0


def test_beam_search_detects_label_flip_and_outperforms_vcl():
    data = list(generate_batches([False] * 4 + [True] * 2))
    beam = make_classifier(Method.beam_search(beta=0.02, p=0.05, width=2), has_hidden_layer=False)
    vcl = make_classifier(Method.vcl(), has_hidden_layer=False)
    for x, y in data[:-1]:
        beam.update(x, y)
        vcl.update(x, y)
    x, y = data[-1]
    assert beam.changes == [4]
    assert (beam.predict(x).argmax(1) == y).float().mean() > 0.9
    assert (vcl.predict(x).argmax(1) == y).float().mean() < 0.8
    torch.testing.assert_close(beam.predict(x).sum(1), torch.ones(128))


@pytest.mark.parametrize(
    "method", [Method.bocd(hazard=0.1, width=2), Method.forgetting(beta=0.1), Method.independent()]
)
def test_network_baselines_adapt_to_label_flip_and_resume_exactly(method):
    first, second, test = generate_batches([False, True, True])
    network, resumed = make_classifier(method), make_classifier(method)
    network.update(*first)
    resumed.load_state_dict(round_trip_state(network.state_dict()))
    assert resumed.update(*second) == network.update(*second)
    assert torch.equal(resumed.predict(test[0]), network.predict(test[0]))
    assert (network.predict(test[0]).argmax(1) == test[1]).float().mean() > 0.85


def test_network_rejects_targets_that_would_broadcast():
    network = BayesianNetwork(nn.Linear(2, 1), method=Method.vcl(), likelihood=lambda mean: Normal(mean, 1.0))
    with pytest.raises(ValueError, match=r"y has shape \(5,\) where the likelihood expects \(5, 1\)"):
        network.update(torch.ones(5, 2), torch.ones(5))


def make_synthetic_periods(seed):
    """Returns documents on four topics of ten words. "mouse" moves from topic 0 to topic 1 in period 4."""
    rng = np.random.default_rng(seed)
    topics = [[f"{name}{index}" for index in range(10)] for name in ("farm", "computer", "sea", "law")]
    periods = []
    for period in range(8):
        words = [topic + ["mouse"] * (index == (period >= 4)) for index, topic in enumerate(topics)]
        periods.append([rng.choice(words[index % 4], 30).tolist() for index in range(80)])
    return periods


@pytest.mark.parametrize("seed", range(3))
def test_injected_semantic_change_ranks_first(seed):
    periods = make_synthetic_periods(seed)
    corpus = [document for period in periods for document in period]
    meanings = WordMeanings.from_corpus(corpus, dimensions=4)
    for period in periods[:3]:
        meanings.update(period)
    state, meanings = round_trip_state(meanings.state_dict()), WordMeanings.from_corpus(corpus, dimensions=4)
    meanings.load_state_dict(state)
    p_change = [meanings.update(period)["mouse"] for period in periods[3:]]

    move, *other_moves = meanings.moves()
    # The context distributions of the words that co-occur with "mouse" also change slightly.
    assert all(other.step == 4 and other.distance < move.distance / 2 for other in other_moves)
    assert (move.word, move.step) == ("mouse", 4)
    assert p_change[1] > 0.99
    assert all(word.startswith(("farm", "mouse")) for word in meanings.company(move.before))
    assert all(word.startswith(("computer", "mouse")) for word in meanings.company(move.after))


def test_word_evidence_equals_the_integral():
    model, grid = WordModel(1), np.linspace(-20, 20, 4001)
    branches = model.branches(
        model.prior(), (np.array([3.0]), np.array([[2.0]])), Method.beam_search(beta=0.25).shifts
    )
    for (evidence, _, _), std in zip(branches, (1, 2), strict=True):
        prior = np.exp(-0.5 * (grid / std) ** 2) / (std * np.sqrt(2 * np.pi))
        assert evidence == pytest.approx(np.log(np.trapezoid(prior * np.exp(3 * grid - grid**2), grid)))


def test_from_corpus_rejects_untokenized_text():
    with pytest.raises(ValueError, match="list of tokens"):
        WordMeanings.from_corpus(["a whole sentence"])
