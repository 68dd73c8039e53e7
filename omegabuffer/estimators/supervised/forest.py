"""The flexible proxy model: extremely randomised trees whose leaf values are refitted for each weighting."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

_TREE_COUNT = 16
_MAX_TRAINING_ROWS = 2**14
_MAX_ROWS_PER_TREE = 2048
_MIN_LEAF_ROWS = 8
_MIN_SPLIT_CANDIDATES = 8


class Forest:
    """Partitions the rows once, so that a weighted fit costs one sparse product.

    Half of the trees are grown on a uniform sample, and half on a weighted one. The partition then suits
    both weightings, even where they imply opposite relations.

    Args:
        x: [rows, inputs], oldest first.
        targets: [rows, outputs]: standardised numbers, or one-hot classes.
        weights: The candidate weight of each row.
        test_indices: The rows that `predict` may be asked for, in increasing order.
        rng: Seeds the trees and the samples.
    """

    def __init__(
        self, x: Tensor, targets: Tensor, weights: Tensor, test_indices: Tensor, rng: np.random.Generator
    ) -> None:
        from sklearn.tree import ExtraTreeRegressor  # Takes half a second, so only on drift.

        self._train_indices = torch.from_numpy(rng.permutation(len(x))[:_MAX_TRAINING_ROWS]).sort().values
        self._test_indices, self._targets = test_indices, targets[self._train_indices]
        inputs = x[torch.cat([self._train_indices, test_indices])].numpy()
        cumulative_weights = [torch.arange(1, len(x) + 1).double(), weights.double().cumsum(0)]
        leaves, leaf_count = [], 0
        for totals in cumulative_weights * (_TREE_COUNT // 2):
            points = torch.from_numpy(rng.random(min(len(x), _MAX_ROWS_PER_TREE))) * totals[-1]
            sample = torch.searchsorted(totals, points).unique()
            tree = ExtraTreeRegressor(
                min_samples_leaf=_MIN_LEAF_ROWS,
                max_features=max(min(_MIN_SPLIT_CANDIDATES, x.shape[1]), x.shape[1] // 3),
                random_state=int(rng.integers(2**31)),
            ).fit(x[sample].numpy(), targets[sample].numpy())
            leaves.append(leaf_count + tree.apply(inputs))
            leaf_count += tree.tree_.node_count
        columns = np.column_stack(leaves).ravel()
        row_starts = np.arange(0, len(columns) + 1, _TREE_COUNT)
        membership = sparse.csr_array((np.ones(len(columns), np.float32), columns, row_starts))
        self._train_leaves = membership[: len(self._train_indices)]
        self._test_leaves = membership[len(self._train_indices) :]

    def predict(self, weights: Tensor, indices: Tensor) -> Tensor:
        """Returns [n, outputs, indices] predictions, trained on the first rows with [n, rows] `weights`."""
        row_count = int(torch.searchsorted(self._train_indices, weights.shape[1]))
        weights = weights[:, self._train_indices[:row_count]].T[:, :, None]
        weights = weights / weights.mean(0)
        weighted = torch.cat([weights * self._targets[:row_count, None], weights], 2)
        sums = torch.from_numpy(self._train_leaves[:row_count].T @ weighted.flatten(1).numpy())
        # One pseudo-row at the overall mean regularises each leaf, and fills those without rows.
        sums = sums.view(-1, *weighted.shape[1:]) + weighted.mean(0)
        values = sums[:, :, :-1] / sums[:, :, -1:]
        test_leaves = self._test_leaves[torch.searchsorted(self._test_indices, indices).numpy()]
        predicted = torch.from_numpy(test_leaves @ values.flatten(1).numpy()) / _TREE_COUNT
        return predicted.view(-1, *values.shape[1:]).permute(1, 2, 0)
