"""Supervised learning on drifting streams and tables."""

from typing import TYPE_CHECKING

from omegabuffer.lazy import make_lazy_getattr

if TYPE_CHECKING:
    from omegabuffer.supervised.loader import StreamLoader

__all__ = ["StreamLoader"]

__getattr__ = make_lazy_getattr(__name__, {"StreamLoader": "loader"})
