"""Migrations of files that earlier releases saved. Only pickles need an explicit call, `load_pickle`."""

from omegabuffer.migrations.pickles import load_pickle

__all__ = ["load_pickle"]
