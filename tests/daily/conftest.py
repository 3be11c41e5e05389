import pytest

import gradcast
from tests.daily.simulated_days import OPTIONS, get_days


@pytest.fixture
def new_directory(tmp_path):
    """A path that does not exist yet."""
    return tmp_path / "model"


@pytest.fixture
def model_directory(new_directory):
    """A model directory that is trained on days 0 to 9."""
    gradcast.update(new_directory, get_days(10), **OPTIONS)
    return new_directory
