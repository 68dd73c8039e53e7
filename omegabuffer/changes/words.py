"""Bayesian skip-gram embeddings with frozen context vectors and one change variable per word."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.sparse.linalg import svds
from scipy.spatial.distance import cosine
from scipy.special import expit

from omegabuffer.changes.methods import Method, Shift
from omegabuffer.changes.search import Branch, Search, Segment
from omegabuffer.changes.serialization import FORMAT_VERSION, validate_state_header

Documents = Iterable[Sequence[str]]

# The paper's settings for the UN debates.
_DEFAULT_METHOD = Method.beam_search(beta=0.25, p=float(expit(-1)), width=8)
_NEWTON_STEPS = 5
# An embedding is identified once its squared norm is this multiple of its total variance.
_MIN_SIGNAL_TO_NOISE = 2.0


class Embedding(NamedTuple):
    """A Gaussian over one word's vector."""

    mean: np.ndarray
    precision: np.ndarray


class Move(NamedTuple):
    """A word's change of meaning at a step, and the cosine distance between its logits before and after."""

    word: str
    step: int
    distance: float
    before: np.ndarray
    after: np.ndarray


class WordModel:
    """One word's vector u with the prior N(0, I). Its data (g, H) are the log-likelihood gᵀu - uᵀHu / 2."""

    def __init__(self, dimensions: int) -> None:
        self._prior = Embedding(np.zeros(dimensions), np.eye(dimensions))

    def prior(self) -> Embedding:
        return self._prior

    def branches(
        self, belief: Embedding, data: tuple[np.ndarray, np.ndarray], shifts: Sequence[Shift]
    ) -> list[Branch]:
        linear_term, hessian = data
        branches: list[Branch] = []
        for shift in shifts:
            precision = shift.beta * belief.precision
            precision_mean = precision @ belief.mean
            if shift.to_prior:
                precision += (1 - shift.beta) * self._prior.precision
            prior_log_partition, _ = _compute_log_partition(precision_mean, precision)
            log_partition, posterior = _compute_log_partition(
                precision_mean + linear_term, precision + hessian
            )
            branches.append((log_partition - prior_log_partition, shift, posterior))
        return branches

    def posterior(self, pending_update: Embedding) -> Embedding:
        return pending_update


class WordMeanings:
    """Detects semantic change per word in a corpus that is processed one time period at a time.

    Args:
        vocabulary: The words to model. Other tokens are ignored.
        contexts: A frozen context vector per word, scaled for word vectors of about N(0, I).
        window: The number of context tokens on each side of a word.
        method: Beam search or one of the baselines, run for each word.
        hindsight: The maximum number of closed segments per word whose embedding is stored.
    """

    def __init__(
        self,
        vocabulary: Sequence[str],
        contexts: np.ndarray,
        *,
        window: int = 4,
        method: Method = _DEFAULT_METHOD,
        hindsight: int = 10,
    ) -> None:
        self.vocabulary, self.contexts, self.window = list(vocabulary), np.asarray(contexts, float), window
        if self.contexts.ndim != 2 or not len(set(vocabulary)) == len(vocabulary) == len(self.contexts):
            raise ValueError(
                f"contexts (shape {self.contexts.shape}) must be a matrix with one row per word, and "
                f"vocabulary ({len(vocabulary)} words) must have no duplicates"
            )
        if window < 1:
            raise ValueError(f"window must be at least 1, not {window}")
        model = WordModel(self.contexts.shape[1])
        self._searches = {word: Search(model, method, hindsight=hindsight) for word in vocabulary}

    @classmethod
    def from_corpus(
        cls, documents: Documents, *, words: int = 1000, dimensions: int = 20, window: int = 4, **options: Any
    ) -> "WordMeanings":
        """Builds a model of the `words` most frequent tokens, with contexts from an SVD of their PMI matrix.

        Skip-gram's optimum factorises that matrix of pointwise mutual information (Levy and Goldberg, 2014).
        Memory grows with `words`².
        """
        documents = [_validate_document(document) for document in documents]
        token_counts = Counter(token for document in documents for token in document)
        vocabulary = [word for word, _ in token_counts.most_common(words)]
        if not 0 < dimensions < len(vocabulary):
            raise ValueError(
                f"dimensions ({dimensions}) must be above 0 and below the vocabulary size ({len(vocabulary)})"
            )
        observed_counts, expected_counts = _count_cooccurrences(documents, vocabulary, window)
        pmi = np.log((observed_counts + 1) / (expected_counts + 1))
        _, singular_values, right_vectors = svds(pmi, dimensions, random_state=0)
        contexts = right_vectors.T * singular_values / len(vocabulary) ** 0.5
        return cls(vocabulary, contexts, window=window, **options)

    def update(self, documents: Documents) -> dict[str, float]:
        """Updates on one period's tokenised `documents`, and returns each word's change probability."""
        observed_counts, expected_counts = _count_cooccurrences(documents, self.vocabulary, self.window)
        p_change = {}
        for index, (word, search) in enumerate(self._searches.items()):
            # The pairs around one token are correlated, so those on each side get a total weight of 1.
            positive, negative = observed_counts[index] / self.window, expected_counts[index] / self.window
            likelihood = self._approximate_likelihood(search.beam[0].belief, positive, negative)
            p_change[word] = search.update(likelihood)
        return p_change

    def segments(self, word: str) -> list[Segment]:
        """Returns a word's latest segments, each with its final `Embedding`."""
        return self._searches[word].segments()

    def moves(self) -> list[Move]:
        """Returns the changes in every word's best hypothesis, in descending order of distance.

        A change from an embedding that was not yet identified marks the word's first use, and is omitted.
        """
        metric = self.contexts.T @ self.contexts
        moves = []
        for word in self.vocabulary:
            for earlier, later in pairwise(self.segments(word)):
                before, after = earlier.posterior.mean, later.posterior.mean
                variance = np.trace(np.linalg.solve(earlier.posterior.precision, metric))
                if before @ metric @ before > _MIN_SIGNAL_TO_NOISE * variance:
                    distance = cosine(self.contexts @ before, self.contexts @ after)
                    moves.append(Move(word, later.start, float(distance), before, after))
        return sorted(moves, key=lambda move: -move.distance)

    def company(self, vector: np.ndarray, count: int = 5) -> list[str]:
        """Returns the `count` context words with the highest logits under the embedding `vector`."""
        return [self.vocabulary[i] for i in np.argsort(-self.contexts @ vector)[:count]]

    def state_dict(self) -> dict[str, Any]:
        """Returns the state as built-in values and tensors."""
        searches = {word: search.state_dict() for word, search in self._searches.items()}
        return {"format": FORMAT_VERSION, "kind": "word model", "searches": searches}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the `state_dict` of a model with the same vocabulary and contexts."""
        validate_state_header(state, "word model")
        if list(state["searches"]) != self.vocabulary:
            raise ValueError("the vocabulary of the saved state differs from this model's")
        for word, search in self._searches.items():
            search.load_state_dict(state["searches"][word])

    def _approximate_likelihood(
        self, belief: Embedding, positive: np.ndarray, negative: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Expands Σ positive · log σ(u·v) + negative · log σ(-u·v) to second order, once for the whole beam.

        The expansion point is the mode under N(`belief.mean`, I), a prior wide enough to cover a change.
        """
        vector, identity = belief.mean, np.eye(len(belief.mean))
        for _ in range(_NEWTON_STEPS):
            probabilities = expit(self.contexts @ vector)
            pair_weights = (positive + negative) * probabilities * (1 - probabilities)
            hessian = (self.contexts.T * pair_weights) @ self.contexts
            gradient = (positive - (positive + negative) * probabilities) @ self.contexts
            linear_term = gradient + hessian @ vector
            step = np.linalg.solve(hessian + identity, linear_term + belief.mean) - vector
            # A full Newton step can overshoot where the logistic is flat.
            vector = vector + step / max(1.0, np.abs(self.contexts @ step).max() / 2)
        return linear_term, hessian


def _compute_log_partition(precision_mean: np.ndarray, precision: np.ndarray) -> tuple[float, Embedding]:
    """Returns log ∫ exp(precision_meanᵀu - uᵀ·precision·u / 2) du up to a constant, and that Gaussian."""
    cholesky, mean, _ = lapack.dposv(precision, precision_mean)
    return float(precision_mean @ mean / 2 - np.log(cholesky.diagonal()).sum()), Embedding(mean, precision)


def _count_cooccurrences(
    documents: Documents, vocabulary: list[str], window: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each word pair's count within `window` tokens, and its expected count under independence."""
    index_by_word, word_count = {word: i for i, word in enumerate(vocabulary)}, len(vocabulary)
    observed_counts = np.zeros((word_count, word_count))
    for document in documents:
        word_indices = np.array(
            [index_by_word.get(token, -1) for token in _validate_document(document)], dtype=np.intp
        )
        for offset in range(1, window + 1):
            left, right = word_indices[:-offset], word_indices[offset:]
            in_vocabulary = (left >= 0) & (right >= 0)
            np.add.at(observed_counts, (left[in_vocabulary], right[in_vocabulary]), 1)
    observed_counts = observed_counts + observed_counts.T
    totals = observed_counts.sum(0)
    pair_count = max(totals.sum(), 1)
    return observed_counts, np.outer(totals, totals) / pair_count


def _validate_document(document: Sequence[str]) -> Sequence[str]:
    if isinstance(document, str):
        raise ValueError("a document must be a list of tokens, not a string: pass [text.split()]")
    return document
