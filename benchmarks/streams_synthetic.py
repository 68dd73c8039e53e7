"""How much of a known label shift `time_weights` removes among 300 noise features, and its false alarms.

python benchmarks/streams_synthetic.py
"""

import numpy as np

from omegabuffer import time_weights
from omegabuffer.runs.statistics import compute_confidence_interval
from omegabuffer.supervised.benchmark.streams import compute_class_priors

ROWS, NOISE_FEATURES, SEEDS = 200, 300, range(10)


def measure_label_shift(seed: int) -> list[float]:
    """Returns the fraction of total variation removed and the effective sample fraction, in percent."""
    rng = np.random.default_rng(seed)
    priors = compute_class_priors(int(rng.integers(30, 61)), 10, 6).double().numpy()
    y = np.concatenate([rng.choice(10, ROWS, p=row / row.sum()) for row in priors])
    weights = time_weights(rng.normal(size=(len(y), NOISE_FEATURES)), np.arange(len(y)) // ROWS, y)
    before, after = (np.abs(np.bincount(y, w) / len(y) - priors[-1]).sum() for w in (None, weights))
    return [100 * (1 - after / before), 100 / np.square(weights).mean()]


def has_false_alarm(seed: int) -> bool:
    """Whether stationary data gets any weight but 1. The seed also picks the size and the kind of target."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(int(rng.integers(500, 5000)), int(rng.integers(1, 40))))
    noisy = x[:, 0] + rng.normal(size=len(x))
    t = np.arange(len(x)) // (ROWS if seed % 2 else 1)
    return bool((time_weights(x, t, [None, noisy, noisy > 0][seed % 3]) != 1).any())


def main() -> None:
    results = np.array([measure_label_shift(seed) for seed in SEEDS])
    for name, values in zip(("shift removed", "effective rows"), results.T, strict=True):
        print(
            "{}: {:.1f}% ± {:.1f}, at least {:.1f}%".format(
                name, *compute_confidence_interval(values), values.min()
            )
        )
    print(f"false alarms: {sum(map(has_false_alarm, range(60)))} of 60")


if __name__ == "__main__":
    main()
