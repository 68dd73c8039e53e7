"""SAC + context runs a cheetah at a hidden, drifting speed in a drifting wind, with time-weighted replay.

    python examples/windvel_sac_context.py --size small --seed 0 --out runs/windvel

The agent reads the last 15 steps, from which it can infer the wind and the target speed.
The paper's set-up is `--size paper --replay paper --eval-episodes 50`. `--help` lists every setting.
"""

import argparse

from omegabuffer.agents.settings import Settings
from omegabuffer.agents.training import train
from omegabuffer.cli.options import add_settings, parse_settings
from omegabuffer.runs.statistics import get_return_curve

parser = argparse.ArgumentParser(description="SAC + context with time-weighted replay on WindVel.")
add_settings(parser, Settings, env="windvel", agent="sac-context", replay="omega")
settings = parse_settings(parser.parse_args(), Settings).filled()

score = get_return_curve(train(settings)).compute_second_half_mean()
print(f"Mean return over the second half of training: {score:.1f}. Curve: {settings.out}")
