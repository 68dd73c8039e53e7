"""Hindsight experience replay on top of the weighted buffer."""

from torchrl.data.replay_buffers import HERReplayBuffer

from omegabuffer.torchrl.buffer import TimeWeightedReplayBuffer


class TimeWeightedHERReplayBuffer(HERReplayBuffer, TimeWeightedReplayBuffer):
    """A `HERReplayBuffer` that samples rows by ω. It takes the arguments of both base classes.

    Goals are relabelled in the sampled batch, so the estimator reads only the stored rows.
    """
