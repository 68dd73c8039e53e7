"""Agents, environments, replay baselines and training runs."""

from typing import TYPE_CHECKING

from omegabuffer.lazy import make_lazy_getattr

if TYPE_CHECKING:
    from omegabuffer.agents.policy import load_policy

__all__ = ["load_policy"]

__getattr__ = make_lazy_getattr(__name__, {"load_policy": "policy"})
