import pytest
from biomedgpt_layout import write_biomedgpt


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    return write_biomedgpt(tmp_path_factory.mktemp("biomedgpt"))
