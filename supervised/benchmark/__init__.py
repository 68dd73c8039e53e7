"""The stream benchmarks of `omegabuffer stream`: drifting streams, weighting methods and classifiers."""
