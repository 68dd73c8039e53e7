"""Detection of abrupt changes by variational beam search (Li, Boyd, Smyth and Mandt, NeurIPS 2021).

Users' pickles contain this package's module paths, class names and instance attribute names, so renaming one
requires a migration.
"""

from typing import TYPE_CHECKING

from omegabuffer.lazy import make_lazy_getattr

if TYPE_CHECKING:
    from omegabuffer.changes.methods import Method
    from omegabuffer.changes.network import BayesianNetwork, Fit
    from omegabuffer.changes.ranking import find_changes
    from omegabuffer.changes.regression import AdaptiveRegression, BayesianRegression
    from omegabuffer.changes.search import Search
    from omegabuffer.changes.watcher import JumpWatcher
    from omegabuffer.changes.words import WordMeanings

# Loaded lazily, so that importing the package imports neither SciPy nor torch.
_MODULE_BY_NAME = {
    "AdaptiveRegression": "regression",
    "BayesianNetwork": "network",
    "BayesianRegression": "regression",
    "Fit": "network",
    "JumpWatcher": "watcher",
    "Method": "methods",
    "Search": "search",
    "WordMeanings": "words",
    "find_changes": "ranking",
}

__all__ = [
    "AdaptiveRegression",
    "BayesianNetwork",
    "BayesianRegression",
    "Fit",
    "JumpWatcher",
    "Method",
    "Search",
    "WordMeanings",
    "find_changes",
]

__getattr__ = make_lazy_getattr(__name__, _MODULE_BY_NAME)
