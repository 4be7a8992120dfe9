"""The protocol, through the official client. The last tests stop the server that all share."""

import http.client
import io
import json
import math
import runpy
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from urllib.parse import urlsplit

import openai
import psutil
import pydicom
import pytest
from pydicom.examples import get_path
from tiny import picture

from medvcd_sdk import MedVCDError, read_image
from medvcd_sdk.evaluation.runs.calls import parse_options
from medvcd_sdk.serve.request import MAX_BYTES
from medvcd_sdk.serve.workers import Workers

SECRET = "Mrs-Quill"


@pytest.fixture
def chat(server):
    def create(messages, **settings):
        settings = {"model": "tiny", "max_tokens": 12, **settings}
        return server.client.chat.completions.create(messages=messages, **settings)

    return create


def text_of(reply):
    if isinstance(reply, openai.Stream):
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply if chunk.choices)
    return reply.choices[0].message.content


def connect(server, method, path, body=None, **headers):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=30)
    usual = {"Authorization": f"Bearer {server.key}", "Content-Type": "application/json"}
    given = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method, path, body, {k: v for k, v in (usual | given).items() if v})
    return closing(connection)


def call(*arguments, **headers):
    with connect(*arguments, **headers) as connection:
        response = connection.getresponse()
        return response.status, json.load(response)


def wait_for_requests(server, count):
    for _ in range(600):
        if call(server, "GET", "/health")[1]["requests"] == count:
            return
        time.sleep(0.05)
    raise AssertionError(f"The server never held {count} requests.")


def test_models(server):
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    assert server.client.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError, match="one model, 'tiny'"):
        server.client.models.retrieve("other")


def test_a_reply_is_asks_with_usage_and_logprobs(chat, asking, vlm):
    answer = vlm.ask(picture(), SECRET, max_new_tokens=12, top_logprobs=3)
    reply = chat(asking(SECRET, picture()), logprobs=True, top_logprobs=3)
    choice, usage = reply.choices[0], reply.usage
    assert (choice.message.content, choice.finish_reason) == (answer.text, "length")
    assert (usage.prompt_tokens, usage.completion_tokens) == (answer.prompt_tokens, 12)
    assert usage.total_tokens == usage.prompt_tokens + 12 > 16 + 12
    tokens = choice.logprobs.content
    assert [each.token for each in tokens] == answer.tokens
    assert [math.exp(each.logprob) for each in tokens] == pytest.approx(answer.probabilities, 1e-4)
    assert [[rival.token for rival in each.top_logprobs] for each in tokens] == [
        [token for token, _ in rivals] for rivals in answer.alternatives
    ]
    assert reply.medvcd["method"] == "medvcd"


def test_a_stream_holds_all_that_a_whole_reply_does(chat, asking):
    settings = {"messages": asking("Why?", picture()), "logprobs": True, "max_tokens": 30}
    settings["seed"] = 0  # Or the first reply would be drafted into the second, and round it.
    whole = chat(**settings)
    first, *pieces, last, counted = chat(
        stream=True, stream_options={"include_usage": True}, **settings
    )
    assert first.choices[0].delta.role == "assistant"
    assert len(pieces) > 3
    assert "".join(each.choices[0].delta.content for each in pieces) == text_of(whole)
    assert last.choices[0].finish_reason == whole.choices[0].finish_reason
    assert last.choices[0].logprobs.content == whole.choices[0].logprobs.content
    assert (last.medvcd, counted.usage, counted.choices) == (whole.medvcd, whole.usage, [])


@pytest.mark.parametrize("stream", [False, True])
def test_stop(chat, asking, stream):
    messages = asking("Why?", picture())
    text = text_of(chat(messages, max_tokens=30))
    stop = next(each for each in text[4:] if each.isascii() and each.isalnum())
    cut = chat(messages, max_tokens=30, stop=stop, stream=stream)
    assert text_of(cut) == text.partition(stop)[0].strip()
    assert stream or cut.choices[0].finish_reason == "stop"


def test_a_conversation_goes_on_from_a_reply(chat, asking, vlm):
    messages = [{"role": "developer", "content": "Be brief."}, *asking("What?", picture())]
    said = chat(messages).choices[0].message
    reply = chat([*messages, said, {"role": "user", "content": "Why?"}])
    messages += [{"role": "assistant", "content": said.content}]
    expected = vlm.ask(question="Why?", messages=messages, max_new_tokens=12)
    assert (text_of(reply), reply.medvcd["method"]) == (expected.text, "medvcd")


def test_dicom_with_a_window_a_frame_or_as_a_study(chat, asking, vlm):
    scan = pydicom.dcmread(get_path("ct"))
    scan.PatientName = SECRET
    scan.save_as(file := io.BytesIO())
    loop = Path(get_path("ybr_color")).read_bytes()
    for data, reading in [
        (file.getvalue(), {}),
        (file.getvalue(), {"window": "lung"}),
        (file.getvalue(), {"window": [40, 400]}),
        (loop, {"frame": 3}),
        (loop, {}),
    ]:
        shown = read_image(data, **reading) if reading else data
        reply = chat(asking("What?", data, **reading))
        assert text_of(reply) == vlm.ask(shown, "What?", max_new_tokens=12).text
    assert reply.medvcd["shown"][0]["total"] == 30


def test_eight_clients_each_get_their_own_reply(chat, asking, vlm):
    cases = [
        ({"max_tokens": 5}, {"max_new_tokens": 5}),
        ({"stream": True}, {}),
        ({"max_completion_tokens": 20, "stream": True}, {"max_new_tokens": 20}),
        (
            {"temperature": 1.5, "seed": 4},
            {"do_sample": True, "temperature": 1.5, "top_k": 0, "seed": 4},
        ),
        ({"temperature": 0, "top_p": 0.5, "n": 1, "user": "u", "tools": None}, {}),
        ({"extra_body": {"method": "vcd"}}, {"method": "vcd"}),
        ({"extra_body": {"method": "medvcd-paper"}, "stream": True}, {"method": "medvcd-paper"}),
        ({"extra_body": {"choices": ["yes", "no"]}}, {"choices": ["yes", "no"]}),
    ]

    def served(index):
        return text_of(chat(asking("Is it?" * (index + 1), picture(index)), **cases[index][0]))

    with ThreadPoolExecutor(8) as clients:
        replies = list(clients.map(served, range(8)))
    assert replies == [
        vlm.ask(picture(index), "Is it?" * (index + 1), **{"max_new_tokens": 12, **settings}).text
        for index, (_, settings) in enumerate(cases)
    ]


def test_a_grounded_answer_brings_its_claims(chat, asking, vlm):
    answer = vlm.ask(picture(), "What?", method="medvcd-grounded", max_new_tokens=30)
    reply = chat(asking("What?", picture()), max_tokens=30, extra_body={"method": answer.method})
    assert (text_of(reply), reply.medvcd["method"]) == (answer.text, "medvcd-grounded")
    for name in ("claims", "vetoed"):
        assert [each["text"] for each in reply.medvcd[name]] == [
            asdict(each)["text"] for each in getattr(answer, name)
        ]


@pytest.mark.parametrize("stream", [False, True])
def test_claims_can_come_in_the_content(chat, asking, stream):
    question, method = asking("Why?", picture()), {"method": "medvcd-grounded"}
    usual = chat(question, extra_body=method)
    reply = chat(question, stream=stream, extra_body=method | {"medvcd_in_content": True})
    assert json.loads(text_of(reply)) == {"text": text_of(usual), **usual.medvcd}


def test_verify_checks_one_pair_within_the_limits(server, asking, vlm):
    url = asking("", picture())[0]["content"][0]["image_url"]["url"]

    def verify(**fields):
        body = {"image": url, "text": f"A mass, says {SECRET}."} | fields
        return server.client.post("/verify", body=body, cast_to=object)

    expected = vlm.verify_batch([(picture(), f"A mass, says {SECRET}.")])[0]
    assert verify()["claims"][0]["support"] == pytest.approx(expected.claims[0].support, abs=1e-4)
    assert verify(image={"url": url}, model="tiny").keys() == expected.to_json().keys()
    for fields, status in (
        ({"text": "a" * 10_001}, 413),
        ({"text": "未见胸腔积液。"}, 400),
        ({"image": "scan.png"}, 400),
        ({"stream": True}, 400),
        ({"model": "another"}, 404),
    ):
        with pytest.raises(openai.APIStatusError) as refused:
            verify(**fields)
        assert refused.value.status_code == status
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").post("/verify", body={}, cast_to=object)


def test_an_abstention_shows_none_of_the_text(chat, asking):
    settings = {"logprobs": True, "stream": True, "extra_body": {"threshold": 0.999}}
    _, text, last = chat(asking("What?", picture()), **settings)
    assert text.choices[0].delta.content == "I am not sure enough to answer."
    assert last.medvcd["abstained"] and last.choices[0].logprobs.content == []


@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_has_a_status_and_a_cause(chat, asking, stream):
    fine = asking(SECRET, picture())
    for status, cause, settings in [
        (404, "one model", {"model": "other"}),
        (400, "max_tokens", {"max_tokens": 4097}),
        (400, "maximum context length is.*context_length_exceeded", {"max_tokens": 4096}),
        (400, "calls no tools", {"tools": [{"type": "function"}], "tool_choice": "required"}),
        (400, "audio: this server has no such", {"audio": {"voice": "alloy"}}),
        (400, "alpha", {"extra_body": {"method": "medvcd(alpha=-1)"}}),
        (400, "damaged|not", {"messages": asking(SECRET, SECRET.encode() * 40)}),
        (400, "blank", {"messages": asking(SECRET, picture().point(lambda _: 0))}),
        (400, "end with the user", {"messages": [*fine, {"role": "assistant", "content": "So"}]}),
        (413, "32 images", {"messages": asking(SECRET, *[picture()] * 33)}),
        (413, "characters", {"messages": asking(SECRET * 30_000)}),
    ]:
        with pytest.raises(openai.APIStatusError, match=cause) as refusal:
            chat(**{"messages": fine, "stream": stream, **settings})
        assert refusal.value.status_code == status
        assert (refusal.value.code == "context_length_exceeded") == (
            "context" in refusal.value.message
        )
        assert SECRET not in refusal.value.message


def test_no_url_is_fetched_and_no_path_opened(chat, asking, tmp_path):
    picture().save(path := tmp_path / "scan.png")
    (tuned := tmp_path / "tuned.json").write_text('{"method": "plain", "options": {}}')
    with socket.create_server(("127.0.0.1", 0)) as mock:
        for url in (f"http://127.0.0.1:{mock.getsockname()[1]}/a.png", str(path), path.as_uri()):
            with pytest.raises(openai.BadRequestError, match="fetches no URL and opens no path"):
                chat(asking("What?", url))
        mock.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock.accept()
    with pytest.raises(openai.BadRequestError, match="Unknown method"):
        chat(asking("What?", picture()), extra_body={"method": str(tuned)})


def test_the_key_is_checked_on_loopback_too_and_on_every_route(server):
    for path in ("/v1/models", "/health", "/v1/chat/completions", f"/{SECRET}"):
        for given in (None, "Bearer wrong", f"Basic {server.key}", "Bearer é"):
            assert call(server, "GET", path, Authorization=given)[0] == 401
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()


def test_bodies_that_are_no_request(server):
    post = server, "POST", "/v1/chat/completions"
    assert call(*post, "{}", Content_Type="text/plain")[0] == 415
    assert call(*post, Content_Length=str(MAX_BYTES + 1))[0] == 413  # With nothing sent yet.
    assert call(*post, (b" " * 2**20 for _ in range(129)))[0] == 413  # With no length given.
    for body in ("", SECRET, "[]", "[" * 100_000, b"\xff"):
        assert call(*post, body)[0] == 400
    assert call(server, "GET", f"/v1/other?q={SECRET}")[0] == 404
    wait_for_requests(server, 0)


def test_a_full_queue_refuses_and_clients_that_leave_free_it(server, chat, asking):
    worker = max(server.process.children(), key=lambda process: process.memory_info().rss)
    body = json.dumps({"model": "tiny", "messages": asking("Why?", picture()), "max_tokens": 1500})
    with ExitStack() as held:
        worker.suspend()
        held.callback(worker.resume)
        for _ in range(10):
            held.enter_context(connect(server, "POST", "/v1/chat/completions", body))
        wait_for_requests(server, 10)
        with pytest.raises(openai.InternalServerError, match="queue is full") as refusal:
            chat(asking("Why?"))
        assert refusal.value.status_code == 503
    wait_for_requests(server, 0)
    assert text_of(chat(asking("Why?")))


def test_the_benchmark_runs(server, vlm, capsys, monkeypatch):
    script = runpy.run_path(str(Path(__file__).parents[2] / "examples/server/benchmark.py"))
    create = server.client.chat.completions.create
    monkeypatch.setattr(
        server.client.chat.completions,
        "create",
        lambda **given: create(**given | {"model": "tiny"}),
    )
    script["speed"](server.client, vlm, 3, pairs=1, each=1)
    script["same"](server.client, vlm, 3)
    script["memory"](server.client, server.process, count=11, every=11)
    printed = capsys.readouterr().out
    assert "8 of 8 batched replies equal" in printed
    assert "8 answered, 1 left, 2 refused" in printed


def test_it_listens_on_one_loopback_port(server):
    processes = [server.process, *server.process.children(recursive=True)]
    sockets = [each for process in processes for each in process.net_connections("inet")]
    listening = [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]
    assert listening == [("127.0.0.1", urlsplit(server.url).port)]
    assert {each.raddr.ip for each in sockets if each.raddr} <= {"127.0.0.1"}


def test_it_stops_whole_having_logged_and_written_nothing(server, chat, asking):
    children = server.process.children(recursive=True)
    stream = chat(asking(SECRET, picture()), max_tokens=1500, stream=True)
    server.process.terminate()
    with pytest.raises(openai.APIError, match="stopping"):
        list(stream)
    assert server.process.wait(30) == 0
    psutil.wait_procs(children, timeout=3)
    assert not [each for each in children if each.is_running() and each.status() != "zombie"]
    assert server.process.stdout.read() == ""
    assert server.log.read_text() == "Loading the model\n"
    assert not list(server.folder.iterdir())


@pytest.mark.parametrize(("load", "cause"), [(parse_options, "Cannot read"), (sys.exit, "ended")])
def test_a_worker_that_fails_or_dies_as_it_loads_says_so(load, cause):
    """Given a device's name, one of these raises our error, and the other ends the process."""
    workers = Workers(load, gpus=0, copies=1, batch_size=8, places=1)
    with pytest.raises(MedVCDError, match=cause), workers.running():
        workers.wait_until_ready()
