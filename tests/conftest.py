from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import settings
from packaging.version import Version

from medvcd_sdk.errors import UnsupportedError

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the public datasets in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def smolvlm_folder(tmp_path_factory):
    import tiny

    return tiny.write_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="session")
def real_smolvlm():
    """SmolVLM-256M with one 512-pixel tile."""
    from medvcd_sdk import load
    from medvcd_sdk.errors import CheckpointError
    from medvcd_sdk.samples import DEMO_MODEL

    try:
        return load(
            DEMO_MODEL,
            device_map="cpu",
            dtype="float32",
            processor_kwargs={"do_image_splitting": False},
        )
    except CheckpointError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        pytest.skip(f"{DEMO_MODEL} could not be downloaded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """The oldest torch that we allow refuses to compile for a CPU."""
    try:
        return (yield)
    except (UnsupportedError, AssertionError) as error:
        if Version(version("torch")) < Version("2.14") and "needs torch 2.14" in str(error):
            pytest.skip("compiling for a CPU needs torch 2.14")
        raise
