"""What real clients send, and what they must not inherit from a checkpoint or from each other."""

import copy
import gzip
import io
import json
import threading
import time

import nibabel
import numpy as np
import psutil
import pydicom
import pytest
import torch
from pydicom.examples import get_path
from tiny import picture

from medvcd_sdk import read_study
from medvcd_sdk.serve import answering, files
from medvcd_sdk.serve.answering import Job, answer_all, prepared
from medvcd_sdk.serve.backlog import Backlog
from medvcd_sdk.serve.request import ChatRequest, Refusal

TOOL = {"type": "function", "function": {"name": "get_current_timestamp", "parameters": {}}}


def job_for(messages, events, **fields):
    body = {"model": "tiny", "messages": messages, "max_tokens": 8, **fields}
    return Job(ChatRequest.read(json.dumps(body).encode()), events.append, lambda: False)


def served(vlm, messages, **fields):
    row = prepared(vlm, job_for(messages, events := [], **fields))
    answer_all([row] if row else [])
    return events[-1]


def nifti(voxels):
    return gzip.compress(nibabel.Nifti1Image(voxels, np.eye(4)).to_bytes(), 1)


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [TOOL], "stream": True},  # Open WebUI's default chat.
        {"tools": [TOOL], "tool_choice": "auto", "parallel_tool_calls": False},
        {"tools": [], "tool_choice": "none", "logit_bias": {}, "modalities": ["text"]},
        {"chat_template_kwargs": {"enable_thinking": False}, "top_k": -1},
    ],
)
def test_fields_that_bind_nothing_change_nothing(vlm, asking, fields):
    expected = vlm.ask(picture(), "Why?", max_new_tokens=8).token_ids
    assert served(vlm, asking("Why?", picture()), **fields).token_ids == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": {"type": "function", "function": {"name": "f"}}},
        {"logit_bias": {"5": 100}},
        {"modalities": ["text", "audio"]},
        {"chat_template_kwargs": {"tone": "<image>"}},
    ],
)
def test_fields_that_would_are_refused(asking, fields):
    with pytest.raises(Refusal, match=next(iter(fields))):
        job_for(asking("Why?"), [], **fields)


@pytest.mark.parametrize("name", ["chat_template", "messages", "options", "self", "images"])
def test_only_a_templates_own_options_reach_it(vlm, asking, name):
    refusal = served(vlm, asking("Why?", picture()), chat_template_kwargs={name: "word"})
    assert refusal.status == 400 and f"does not read {name}" in refusal.message


def test_a_greeting_is_left_out_and_a_bare_image_is_described(vlm, asking):
    opening = [{"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "Hi!"}]
    bare = [{"role": "user", "content": asking("", picture())[0]["content"][:1]}]
    for messages, question in (
        (bare, "Describe this image."),
        (asking("", picture()), "Describe this image."),
        ([*bare, {"role": "user", "content": "Why?"}], "Why?"),
    ):
        expected = vlm.ask(picture(), question, system="Be brief.", max_new_tokens=8)
        found = served(vlm, [*opening, *messages])
        assert found.probabilities == pytest.approx(expected.probabilities, rel=1e-4)


def test_a_request_names_a_series(vlm, asking):
    volumes = nifti(np.random.default_rng(0).random((40, 40, 3, 2), np.float32))
    answer = served(vlm, asking("Why?", volumes, series=2))
    assert answer.shown[0].series == 2
    assert answer.text == vlm.ask(read_study(volumes, series=2), "Why?", max_new_tokens=8).text
    for messages in (asking("Why?", volumes), asking("Why?", picture(), series=1)):
        with pytest.raises(Refusal, match="series"):
            job_for(messages, [])


@pytest.mark.parametrize(
    "shipped",
    [
        {"do_sample": True, "top_k": 1, "top_p": 0.001, "repetition_penalty": 3.0},
        {"do_sample": True, "top_k": 2, "top_p": 0.1, "min_p": 0.9, "no_repeat_ngram_size": 1},
    ],
)
def test_the_checkpoints_sampling_and_penalties_do_not_apply(vlm, asking, shipped, monkeypatch):
    def replies():
        return [
            served(vlm, asking("Why?", picture()), method="plain", max_tokens=30, **each).token_ids
            for each in ({}, {"temperature": 2, "seed": 1}, {"temperature": 2, "top_k": 1})
        ]

    greedy, drawn, narrowed = expected = replies()
    assert narrowed == greedy != drawn
    monkeypatch.setattr(vlm.model, "generation_config", copy.deepcopy(vlm.model.generation_config))
    vlm.model.generation_config.update(**shipped)
    assert replies() == expected


def test_ask_samples_when_told_to_though_the_checkpoint_keeps_one_token(vlm, monkeypatch):
    asked, drawing = (picture(), "Why?"), {"do_sample": True, "seed": 1, "max_new_tokens": 8}
    expected = vlm.ask(*asked, top_k=0, **drawing).token_ids
    monkeypatch.setattr(vlm.model.generation_config, "top_k", 1)
    assert vlm.ask(*asked, **drawing).token_ids == expected
    assert vlm.ask(*asked, top_k=1, **drawing).token_ids != expected


def test_running_out_of_a_cpus_memory_fails_one_question(vlm, asking):
    def allocate(module, arguments):
        if arguments[0].shape[-1] > 200:
            torch.empty(2**60, dtype=torch.uint8)

    with vlm.model.get_input_embeddings().register_forward_pre_hook(allocate):
        assert served(vlm, asking("Why? " * 60, picture())).status == 413
        questions = [(picture(1), "Why? " * 60), (picture(2), "Why?")]
        large, small = vlm.ask_batch(questions, max_new_tokens=2)
    assert "allocate" in large.error and small.error is None


@pytest.mark.parametrize(
    "method",
    ["medvcd(alpha=1e308)", f"vcd(alpha={'9' * 400})", "icd(token_ids=(3,))", "only(layer=1e30)"],
)
def test_a_setting_that_cannot_work_is_the_clients_fault(vlm, asking, method):
    assert served(vlm, asking("Why?", picture()), method=method).status == 400


def test_the_limits_hold_for_all_of_a_requests_studies_together(vlm, asking, monkeypatch):
    volume = nifti(np.zeros((500, 500, 100), np.uint8))
    assert job_for(asking("Why?", volume), []).request.work == 500 * 500 * (100 + 8)
    with pytest.raises(Refusal, match="voxels"):
        job_for(asking("Why?", *[volume] * 21), [])

    scan = pydicom.dcmread(get_path("ct"))
    scan.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian
    scan.save_as(deflated := io.BytesIO())
    monkeypatch.setattr(files, "MAX_TOTAL_PIXELS", 128 * 128)
    assert served(vlm, asking("Why?", deflated.getvalue())).text
    assert "pixels" in served(vlm, asking("Why?", *[deflated.getvalue()] * 2)).message


def test_a_light_request_is_answered_while_heavy_ones_are_read(vlm, asking, monkeypatch):
    may_read, read_in = threading.Event(), answering.Studies.read_in

    def held(self, question):
        assert threading.current_thread() is threading.main_thread() or may_read.wait(30)
        return read_in(self, question)

    monkeypatch.setattr(answering.Studies, "read_in", held)
    volume, backlog, heavy, light = (
        nifti(np.zeros((64, 64, 5000), np.uint8)),
        Backlog(vlm, 8),
        [],
        [],
    )
    jobs = [job_for(asking("Why?", volume), heavy, allow_blank=True) for _ in range(3)]
    answer_all(backlog.rows_for([*jobs, job_for(asking("Why?", picture()), light)]))
    assert (len(light), heavy, backlog.waiting) == (1, [], 3)
    may_read.set()
    for _ in range(3000):
        if backlog.waiting:
            time.sleep(0.01)
            answer_all(backlog.rows_for([]))
    assert [answer.shown[0].total for answer in heavy] == [5000] * 3


def test_a_server_answers_a_heavy_request_and_leaves_no_process_when_killed(server, asking):
    messages = asking("Why?", nifti(np.zeros((64, 64, 5000), np.uint8)))
    reply = server.client.chat.completions.create(
        model="tiny", messages=messages, max_tokens=2, extra_body={"allow_blank": True}
    )
    assert reply.medvcd["shown"][0]["total"] == 5000
    children = server.process.children(recursive=True)
    server.process.kill()

    def alive():
        return [each for each in children if each.is_running() and each.status() != "zombie"]

    for _ in range(20):
        if alive():
            psutil.wait_procs(children, timeout=0.5)
    left = alive()
    for each in left:
        each.kill()
    assert not left
