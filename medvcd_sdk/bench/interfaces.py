"""Arms that do the work through a run, a review or a server. No arm's time includes loading."""

import base64
import csv
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import requests

from medvcd_sdk.asking.answer import Question
from medvcd_sdk.bench.measuring import RunOutput, TimedArm
from medvcd_sdk.bench.workloads import Work, with_own_caches
from medvcd_sdk.errors import MedVCDError
from medvcd_sdk.evaluation.reviewing.steps import verify_table
from medvcd_sdk.evaluation.runs.config import Experiment
from medvcd_sdk.evaluation.runs.runner import run_plan
from medvcd_sdk.evaluation.runs.starting import plan_run
from medvcd_sdk.vlm.model import VLM

_REPORT = "The heart is enlarged. There is a small left pleural effusion. No pneumothorax is seen."


@contextmanager
def _as_table(questions: Sequence[Question]) -> Iterator[tuple[Path, Path]]:
    """A table of their images, each with a report, and a folder for the results."""
    with TemporaryDirectory() as folder:
        table = Path(folder, "reports.csv")
        with table.open("w", newline="", encoding="utf-8") as file:
            rows = ((Path(each.image).absolute(), _REPORT) for each in questions)
            csv.writer(file).writerows([("image", "report"), *rows])
        yield table, Path(folder, "out")


def run_arm(vlm: VLM, work: Work, source: str, method: str) -> TimedArm:
    """`medvcd run` of the model at `source`, from the table to the run's folder."""
    twin, forget = with_own_caches(vlm, compiled=True)

    def answer(questions: Sequence[Question], **fewer: int) -> RunOutput:
        with _as_table(questions) as (table, out):
            experiment = Experiment(
                models=source,
                datasets=table,
                methods=method,
                controls=False,
                prompts={"report": questions[0].text},
                max_new_tokens=(dict(work.search) | fewer)["max_new_tokens"],
                batch_size=work.rows,
            )
            records = run_plan(plan_run(experiment, out), out, loaded=twin).records
        return RunOutput(
            sum(len(vlm.text.ids(each.reply)) for each in records if each.reply.strip())
        )

    return work.arm("medvcd run", answer, forget)


def verify_arm(vlm: VLM, work: Work) -> TimedArm:
    """`medvcd verify --data` of a short report on each image, from the table to the page."""

    def answer(questions: Sequence[Question], **_: int) -> RunOutput:
        with _as_table(questions) as (table, out):
            verify_table(vlm, table, out=out, batch_size=work.rows)
        return RunOutput(0)

    return work.arm("medvcd verify", answer)


@contextmanager
def server_arm(work: Work, options: Sequence[str]) -> Iterator[TimedArm]:
    """`medvcd serve` with these options, on loopback. Each row has a client of its own."""
    command = [sys.executable, "-m", "medvcd_sdk", "serve", *options, "--name", "model"]
    command += ["--port", "0", "--batch-size", str(work.rows), "--queue", str(2 * work.rows)]
    key = secrets.token_hex()

    def chat(question: Question, most: int) -> int:
        url = f"data:;base64,{base64.b64encode(Path(question.image).read_bytes()).decode()}"
        image = {"type": "image_url", "image_url": {"url": url}}
        message = {"role": "user", "content": [image, {"type": "text", "text": question.text}]}
        with requests.Session() as session:
            session.trust_env = False  # No proxy may see the image.
            session.headers["Authorization"] = f"Bearer {key}"
            body = {"model": "model", "messages": [message], "max_tokens": most, "check": False}
            reply = session.post(f"{ready.split()[-1]}/chat/completions", json=body).json()
        if "error" in reply:
            raise MedVCDError(reply["error"]["message"])
        return int(reply["usage"]["completion_tokens"])

    def answer(questions: Sequence[Question], **fewer: int) -> RunOutput:
        most = (dict(work.search) | fewer)["max_new_tokens"]
        with ThreadPoolExecutor(work.rows) as clients:
            return RunOutput(sum(clients.map(chat, questions, [most] * len(questions))))

    env = os.environ | {"MEDVCD_API_KEY": key}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as server:
        try:
            if not (ready := server.stdout.readline() if server.stdout else ""):
                raise MedVCDError("The server did not start, for the cause that it gave above.")
            yield work.arm("medvcd serve", answer, is_in_process=False)
        finally:
            server.terminate()
