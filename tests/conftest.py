from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# The networks under test are small, and the tests run in several processes.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def shared():
    """Returns the directory of reference files, `../shared`, or skips the test if it does not exist."""
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip("needs the reference files in ../shared, which are not part of the project")
    return directory
