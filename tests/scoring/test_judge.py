import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from types import SimpleNamespace

import pytest

from medvcd_sdk.errors import OptionError
from medvcd_sdk.evaluation.metrics.judge import KEY_VARIABLE, Judge
from medvcd_sdk.evaluation.metrics.selection import Metrics
from medvcd_sdk.evaluation.scoring import score


@pytest.fixture
def endpoint():
    """A judge on loopback. It follows `script`: a text is a verdict, and a number a status."""
    script, requests = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.path, self.headers["Authorization"], body))
            step = script.pop(0)
            self.send_response(step if isinstance(step, int) else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": step}}]}).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        origin = f"http://127.0.0.1:{server.server_port}"
        yield SimpleNamespace(origin=origin, url=f"{origin}/v1", script=script, requests=requests)
        server.shutdown()


@pytest.fixture
def judged(answer_file):
    def run(replies, judge):
        path = answer_file(
            [{"question": "Why?", "reply": each, "gold": "Edema"} for each in replies]
        )
        return score(path, metrics=Metrics(judge=judge)).to_json()

    return run


def test_unread_verdicts_are_counted_and_never_zero(endpoint, judged):
    endpoint.script += ["1", "**Score: 3**", "10", "2.5", "I will not", "0: it agrees\n1"]
    found = judged(["a", "b", "c", "d", "e", "f", ""], Judge("m", endpoint.url))["open"]
    assert (found["s_h"], found["s_h_unread"]) == ((1 + 3 + 5) / 3, 4 / 7)


def test_the_request(endpoint, judged, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for another host")
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", endpoint.origin)  # A proxy would be sent the whole URL.
    endpoint.script += [503, "0", "0"]
    judged(['"} {case}'], Judge("m", endpoint.url))
    path, key, body = endpoint.requests[-1]
    assert (path, key, body["model"]) == ("/v1/chat/completions", None, "m")
    assert r'"reply": "\"} {case}"' in body["messages"][0]["content"]
    monkeypatch.setenv(KEY_VARIABLE, "ours")
    judged(["a"], Judge("m", endpoint.url))
    assert endpoint.requests[-1][1] == "Bearer ours"


@pytest.mark.parametrize("status", [401, 307])
def test_a_failure_keeps_the_verdicts_so_far(endpoint, judged, tmp_path, status):
    judge = Judge("m", endpoint.url, tmp_path / "verdicts.db")
    endpoint.script += ["1", status, "4"]
    failed = judged(["a", "b"], judge)
    assert f"HTTP {status}" in failed["missing"]["s_h"] and "s_h" not in failed["open"]
    assert judged(["a", "b"], judge)["open"]["s_h"] == 2.5
    assert len(endpoint.requests) == 3


def test_a_model_that_refuses_a_temperature_is_asked_without_one(endpoint, judged):
    endpoint.script += [400, "1", "3"]
    assert judged(["a", "b"], Judge("m", endpoint.url))["open"]["s_h"] == 2
    assert ["temperature" in body for *_, body in endpoint.requests] == [True, False, False]


def test_a_refused_reply_is_counted_and_the_rest_are_judged(endpoint, judged):
    endpoint.script += [400, 400, "1", 413, "3"]
    found = judged(["a", "b", "c", "d"], Judge("m", endpoint.url))["open"]
    assert (found["s_h"], found["s_h_unread"]) == (2, 1 / 2)
    assert endpoint.requests[-1][2]["temperature"] == 0


def test_a_judge_that_refuses_everything_stops_early_with_no_score(endpoint, judged):
    endpoint.script += [400] * 40
    found = judged(["", *map(str, range(100))], Judge("m", endpoint.url))
    assert "no verdict on any of 20" in found["missing"]["s_h"] and "s_h" not in found["open"]


@pytest.mark.parametrize("path", ["", "/", "/chat/completions"])
def test_a_query_stays_at_the_end_of_the_url(endpoint, judged, path):
    endpoint.script += ["1"]
    judged(["a"], Judge("m", f"{endpoint.url}{path}?api-version=2024/10"))
    assert endpoint.requests[0][0] == "/v1/chat/completions?api-version=2024/10"


@pytest.mark.parametrize("url", ["localhost:8000", "http://[::1/v1", "http://localhost:port"])
def test_a_malformed_url_is_refused(url):
    with pytest.raises(OptionError, match="must look like"):
        Judge("m", url)


def test_a_local_judge(judged, tmp_path):
    import torch
    from transformers import BertTokenizer, GPT2Config, GPT2LMHeadModel

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "3"]
    tokenizer = BertTokenizer({word: number for number, word in enumerate(vocabulary)})
    tokenizer.chat_template = "[CLS]{{ messages[0].content }}[SEP]"
    sizes = {"vocab_size": 6, "n_embd": 6, "n_layer": 1, "n_head": 1}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=2, eos_token_id=5))
    with torch.no_grad():  # It says "3" whatever it is asked.
        model.lm_head.weight.copy_(torch.eye(6))
        model.transformer.ln_f.bias[5] = 100
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path / "judge")
    assert judged(["[SEP] a"], Judge(str(tmp_path / "judge")))["open"]["s_h"] == 3
