"""Reads users' tables, and writes them back with results added."""

from omegabuffer.supervised.tables.table import Table

__all__ = ["Table"]
