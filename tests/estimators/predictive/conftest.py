import copy

import pytest

from square import SquareStream


@pytest.fixture(scope="package")
def healthy_stream():
    return SquareStream().write_rows(3000)


@pytest.fixture
def stream(healthy_stream):
    return copy.deepcopy(healthy_stream)
