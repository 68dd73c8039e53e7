"""Parses and encodes the columns of data frames and files as model inputs."""

from omegabuffer.supervised.columns.encoding import (
    FeatureMatrix,
    encode_features,
    format_cell,
    format_number,
    is_category,
    is_label,
    is_measured_in_days,
    to_float_array,
)

__all__ = [
    "FeatureMatrix",
    "encode_features",
    "format_cell",
    "format_number",
    "is_category",
    "is_label",
    "is_measured_in_days",
    "to_float_array",
]
