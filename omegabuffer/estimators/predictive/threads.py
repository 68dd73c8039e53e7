"""Keeps NumPy's linear algebra on one thread while the estimator works."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


def limit_blas_threads() -> AbstractContextManager[Any]:
    """Limits BLAS to one thread: the matrices are small, and several threads mostly wait for each other."""
    blas = _get_blas_libraries()
    # If another thread has set the limit, that one restores it.
    return (
        blas.limit(limits=1) if any(library["num_threads"] > 1 for library in blas.info()) else nullcontext()
    )


@cache
def _get_blas_libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
