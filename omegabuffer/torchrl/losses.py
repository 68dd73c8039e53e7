"""Makes a stock TorchRL loss apply its weights as the paper does."""

from typing import Any

from torchrl.objectives import LossModule

from omegabuffer.torchrl.compat import PlainMean

# The first of these that a loss has fits its Q function. SAC and IQL also have a value_loss, which does not.
_CRITIC_METHODS = (
    ("qvalue_v1_loss", "qvalue_v2_loss"),
    ("qvalue_loss",),
    ("q_loss",),
    ("loss_value",),
    ("value_loss",),
)
# CQL's conservative term trains the critic too.
_CONSERVATIVE_METHOD = "cql_loss"


def weight_critic_only[Loss: LossModule](loss: Loss) -> Loss:
    """Makes a loss apply `priority_weight` to its critic alone and as mean(w·l), as the paper does.

    Stock losses weight the actor and the temperature too, and divide by the batch's sum of weights, so that
    a batch of stale rows trains at full strength. This matters only where ω reaches the loss as a weight:
    with `preset="paper"`, or with a sampler whose distribution ω cannot weight.

    Args:
        loss: A SAC, TQC, TD3, DDPG, CrossQ, IQL or CQL loss. It is changed in place, and returned.

    Raises:
        TypeError: If the loss has no separate method for its critic.
    """
    names = next((group for group in _CRITIC_METHODS if hasattr(loss, group[-1])), None)
    if names is None:
        raise TypeError(
            f"{type(loss).__name__} has no separate method for its critic, so it weights all of its terms "
            "or none. Use it as it is; a DQN loss is a critic alone already."
        )
    loss.use_prioritized_weights = False
    PlainMean(loss).install()
    for name in names + (_CONSERVATIVE_METHOD,) * hasattr(loss, _CONSERVATIVE_METHOD):
        setattr(loss, name, _WeightedMethod(loss, name))
    return loss


class _WeightedMethod:
    """Calls a loss's method with its weighting switched on. Unlike a closure, it survives deepcopy."""

    def __init__(self, loss: LossModule, name: str) -> None:
        self._loss = loss
        self._name = name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._loss.use_prioritized_weights = True
        try:
            return getattr(type(self._loss), self._name)(self._loss, *args, **kwargs)
        finally:
            self._loss.use_prioritized_weights = False
