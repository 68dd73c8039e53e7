"""`AdaptiveRegression` on regressions of 1,000 rows whose weights are resampled three times.

    python benchmarks/changes_jumps.py

Inputs and weights are N(0, 1). A row with p_change above 0.5 is a detection if it is at most 10 rows after a
jump, and otherwise a false alarm.
"""

import numpy as np

from omegabuffer.changes import AdaptiveRegression
from omegabuffer.runs.statistics import compute_confidence_interval

ROW_COUNT, SEED_COUNT = 1000, 20


def run_trial(seed: int, input_count: int, noise_std: float) -> tuple[int, int, float]:
    """Returns the detection count, the false alarm count, and the ratio of the MAE to that of the noise."""
    rng = np.random.default_rng(seed)
    jumps = np.array([250, 500, 750]) + rng.integers(-80, 80, 3)
    x, errors = rng.normal(size=(ROW_COUNT, input_count)), rng.normal(0, noise_std, ROW_COUNT)
    weights = rng.normal(size=(4, input_count + 1))[
        np.searchsorted(jumps, np.arange(ROW_COUNT), side="right")
    ]
    y = weights[:, 0] + (weights[:, 1:] * x).sum(1) + errors
    predictions, p_change = AdaptiveRegression(input_count).run(x, y)
    detections = sum(bool((p_change[jump : jump + 11] > 0.5).any()) for jump in jumps)
    false_alarms = int((p_change > 0.5).sum()) - detections
    return detections, false_alarms, np.abs(predictions - y).mean() / np.abs(errors).mean()


def main() -> None:
    print("| inputs | noise | jumps detected | max false alarms per run | MAE / noise MAE | worst run |")
    for input_count, noise_std in [(1, 0.1), (3, 0.1), (3, 0.5), (10, 0.1), (10, 0.5)]:
        trials = [run_trial(seed, input_count, noise_std) for seed in range(SEED_COUNT)]
        detections, false_alarms, error_ratios = np.array(trials).T
        mean_ratio, half_width = compute_confidence_interval(error_ratios)
        print(
            f"| {input_count} | {noise_std} | {detections.sum():.0f} of {3 * SEED_COUNT} "
            f"| {false_alarms.max():.0f} | {mean_ratio:.2f} ± {half_width:.2f} | {error_ratios.max():.2f} |"
        )


if __name__ == "__main__":
    main()
