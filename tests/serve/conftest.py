"""One server on loopback, with a tiny random model, for all the tests that need one."""

import base64
import io
import os
import subprocess
import sys
from types import SimpleNamespace

import openai
import psutil
import pytest

from medvcd_sdk import load

KEY = "a-key-for-the-tests"


@pytest.fixture(scope="session")
def vlm(smolvlm_folder):
    return load(smolvlm_folder, device_map="cpu")


@pytest.fixture(scope="session")
def asking():
    """Makes the `messages` of a question about some images: pictures, files' bytes or URLs."""

    def part(image, **reading):
        if hasattr(image, "save"):
            image.save(file := io.BytesIO(), "PNG")
            image = file.getvalue()
        if isinstance(image, bytes):
            image = "data:application/octet-stream;base64," + base64.b64encode(image).decode()
        return {"type": "image_url", "image_url": {"url": image, **reading}}

    def messages(text, *images, **reading):
        parts = [*(part(image, **reading) for image in images), {"type": "text", "text": text}]
        return [{"role": "user", "content": parts}]

    return messages


@pytest.fixture(scope="module")
def server(smolvlm_folder, tmp_path_factory):
    folder, log = tmp_path_factory.mktemp("server"), tmp_path_factory.mktemp("log") / "log"
    command = [sys.executable, "-m", "medvcd_sdk", "serve", "--model", smolvlm_folder]
    command += ["--name", "tiny", "--port", "0", "--queue", "10", "--device-map", "cpu"]
    settings = os.environ | {"MEDVCD_API_KEY": KEY, "OMP_NUM_THREADS": "1"}
    with (
        log.open("w") as errors,
        psutil.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, text=True, env=settings, cwd=folder
        ) as process,
    ):
        try:
            ready = process.stdout.readline()
            assert ready.startswith("Serving tiny at http://127.0.0.1:"), log.read_text()
            url, http = ready.split()[-1], openai.DefaultHttpxClient(trust_env=False)  # No proxy.
            client = openai.OpenAI(
                base_url=url, api_key=KEY, max_retries=0, timeout=60, http_client=http
            )
            yield SimpleNamespace(
                process=process, log=log, folder=folder, url=url, key=KEY, client=client
            )
        finally:
            if process.poll() is None:
                process.terminate()
