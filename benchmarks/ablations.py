"""Disables one component of the default estimator at a time, on the RL task that motivates it.

    python benchmarks/ablations.py

Finished runs are skipped. The full estimator's scores are `omega` in benchmarks/rl.py. The components whose
effect shows in the weights themselves are ablated by benchmarks/known_worlds.py.
"""

import argparse
from pathlib import Path

import rl
from rl_report import write_results

from omegabuffer.agents.settings import Settings
from omegabuffer.estimators import PredictiveEstimator, PredictiveSettings

ABLATIONS = {
    "omega-no-recency": (PredictiveSettings(recency_share=0.0), ["dclaw"]),
    "omega-no-lead": (PredictiveSettings(lead_rows=0), ["rotate-fast"]),
    "omega-no-floor": (PredictiveSettings(rows_per_column=0), ["windvel-slow"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tasks", nargs="+", choices=rl.TASKS, help="replace each ablation's own")
    parser.add_argument("--ablations", nargs="+", choices=ABLATIONS, default=list(ABLATIONS))
    parser.add_argument("--seeds", type=rl.parse_seed_range, default=range(5), help="one, or FIRST-LAST")
    parser.add_argument("--out", type=Path, default=Path("runs/ablations"))
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        for name in arguments.ablations:
            ablated, tasks = ABLATIONS[name]
            for task in arguments.tasks or tasks:
                out = arguments.out / task / name / str(seed)
                quiet = {"checkpoint_seconds": 0, "plot": False, "progress": False}
                settings = Settings(**rl.TASKS[task].settings, seed=seed, out=out, **quiet).filled()
                if rl.is_pending(settings):
                    print(rl.train_run(settings, PredictiveEstimator(settings=ablated))[0], flush=True)
    write_results(arguments.out, list(rl.TASKS))


if __name__ == "__main__":
    main()
