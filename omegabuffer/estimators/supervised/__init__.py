"""The default estimator for supervised data, and its tests for drift in labels, inputs and their relation."""
