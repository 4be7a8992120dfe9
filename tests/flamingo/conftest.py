import pytest
from flamingo_layout import write_med_flamingo


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    return write_med_flamingo(tmp_path_factory.mktemp("flamingo"))
