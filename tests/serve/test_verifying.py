"""/v1/verify and `medvcd_in_content` in a worker, with no server around it."""

import json

import pytest
from day import Day
from tiny import picture

from medvcd_sdk import Verifier, load_verifier
from medvcd_sdk.serve.answering import Job, answer_all, prepared
from medvcd_sdk.serve.request import ChatRequest, Refusal, VerifyRequest


def served(model, *requests):
    replies = [[] for _ in requests]
    jobs = [Job(each, own.append, bool) for each, own in zip(requests, replies, strict=True)]
    answer_all([row for job in jobs if (row := prepared(model, job))])
    return [own[-1] for own in replies]


@pytest.fixture
def requests(asking):
    def verify(seed, text):
        image = asking("", picture(seed))[0]["content"][0]["image_url"]
        return VerifyRequest.read(json.dumps({"image": image, "text": text}).encode())

    chat = {"model": "tiny", "messages": asking("Why?", picture()), "max_tokens": 2}
    return verify, ChatRequest.read(json.dumps(chat).encode())


def test_waiting_reports_share_a_batch_and_a_bad_one_fails_alone(vlm, requests, monkeypatch):
    (verify, chat), sizes, verify_batch = requests, [], Verifier.verify_batch

    def counted(self, pairs, **settings):
        sizes.append(len(pairs))
        return verify_batch(self, pairs, **settings)

    monkeypatch.setattr(Verifier, "verify_batch", counted)
    first, answer, second = served(vlm, verify(0, "A mass."), chat, verify(1, "No mass."))
    assert sizes == [2] and len(answer.token_ids) == 2
    assert [first.claims, second.claims] == [
        vlm.verify(picture(0), "A mass."),
        vlm.verify(picture(1), "No mass."),
    ]
    refusal, again = served(vlm, verify(1, " "), verify(0, "A mass."))
    assert refusal.status == 400 and again == first


def test_a_server_without_a_model_only_verifies(requests, tmp_path):
    verify, chat = requests
    found, refusal = served(load_verifier(Day(tmp_path).calibration), verify(0, "A mass."), chat)
    assert found.claims[0].finding == "mass"
    assert isinstance(refusal, Refusal) and "--model" in refusal.message
