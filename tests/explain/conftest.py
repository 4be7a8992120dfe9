import pytest
import tiny

from medvcd_sdk import load
from medvcd_sdk.explain import explain


@pytest.fixture(scope="session")
def vlm(smolvlm_folder):
    return load(smolvlm_folder, refresh_every=3, device_map="cpu")


@pytest.fixture(scope="session")
def explanation(vlm):
    return explain(vlm, tiny.picture(), "Why?", max_new_tokens=8, min_new_tokens=8)
