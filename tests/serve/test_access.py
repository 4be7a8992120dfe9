"""Who is let in, and what is read. No test here opens any address but loopback."""

import json
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from medvcd_sdk.cli import app
from medvcd_sdk.errors import OptionError
from medvcd_sdk.serve.access import bind, check_access, key_for
from medvcd_sdk.serve.request import ChatRequest, Refusal

OTHERS = ["0.0.0.0", "::", "", "192.0.2.1", "gpu.example", "localhost.example"]


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("MEDVCD_API_KEY", raising=False)


@pytest.mark.parametrize("host", OTHERS)
def test_any_address_but_loopback_needs_a_key(host, monkeypatch):
    with pytest.raises(OptionError, match="MEDVCD_API_KEY"):
        key_for(host)
    monkeypatch.setenv("MEDVCD_API_KEY", "key\n")
    assert key_for(host) == key_for("127.0.0.1") == "key"


def test_the_command_refuses_before_it_binds_or_loads(monkeypatch):
    monkeypatch.setattr("medvcd_sdk.serve.running.bind", pytest.fail)
    monkeypatch.setattr("medvcd_sdk.serve.workers.Workers.running", pytest.fail)
    for options, cause in ((["--host", "0.0.0.0"], "needs a key"), (["--queue", "0"], "--queue")):
        with pytest.raises(OptionError, match=cause):
            app(["serve", "--model", "none", *options], standalone_mode=False)


@pytest.mark.parametrize("key", ["", " ", "clé"])
def test_a_key_that_could_not_be_checked_is_refused(key, monkeypatch):
    monkeypatch.setenv("MEDVCD_API_KEY", key)
    with pytest.raises(OptionError, match="blank or not ASCII"):
        key_for("127.0.0.1")


def test_without_a_key_a_request_must_name_loopback():
    assert key_for("localhost") is key_for("::1") is None
    for host in ("localhost", "LOCALHOST:80", "127.0.0.1:8000", "[::1]:8000"):
        check_access({"host": host}, None)
    for host in [*OTHERS, "127.0.0.1.example:8000"]:
        with pytest.raises(Refusal, match="403"):
            check_access({"host": host}, None)


def test_with_a_key_the_key_decides():
    check_access({"host": "gpu.example", "authorization": "bearer key"}, "key")
    with pytest.raises(Refusal, match="401"):
        check_access({"host": "localhost", "authorization": "Bearer ke"}, "key")


def test_a_port_in_use():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(OptionError, match="another --port"),
    ):
        bind("localhost", taken.getsockname()[1])


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=5,
)


@pytest.mark.parametrize("field", ["messages", "stop", "seed", "temperature", "stream_options"])
@given(value=VALUES)
def test_any_value_is_read_or_refused(field, value):
    body = {"model": "m", "messages": [{"role": "user", "content": "Mrs Quill"}], field: value}
    try:
        request = ChatRequest.read(json.dumps(body).encode())
    except Refusal as refusal:
        assert refusal.status == 400 and field in refusal.message
    else:
        assert "Quill" not in repr(request) + str(request)
        json.dumps(request.settings(), allow_nan=False)


def test_a_flood_of_values_is_refused_unparsed():
    with pytest.raises(Refusal, match="JSON values"):
        ChatRequest.read(b"[" + b"0," * 500_000)
