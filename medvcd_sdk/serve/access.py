"""Who may use the server: anyone on this machine or, once a key is set, only those who hold it."""

import ipaddress
import os
import secrets
import socket
from collections.abc import Mapping

from medvcd_sdk.errors import OptionError
from medvcd_sdk.serve.request import Refusal

KEY_VARIABLE = "MEDVCD_API_KEY"


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach `host`. No name is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def key_for(host: str) -> str | None:
    """The key that is set, if any. Without one, an address other than loopback is refused."""
    key = os.environ.get(KEY_VARIABLE)
    if key is None and not is_loopback(host):
        raise OptionError(
            f"Other machines can reach {host!r}, so the server needs a key. Set {KEY_VARIABLE} to "
            "a long random string, or leave --host out."
        )
    if key is not None and not (key.strip() and key.strip().isascii()):
        raise OptionError(f"{KEY_VARIABLE} is blank or not ASCII. Set it to a long random string.")
    return key and key.strip()


def check_access(headers: Mapping[str, str], key: str | None) -> None:
    """Refuse a request that lacks the key or, if there is none, that names another host."""
    if key is not None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        right = secrets.compare_digest(given.strip().encode(), key.encode())
        if scheme.lower() != "bearer" or not right:
            raise Refusal(401, "The API key is missing or wrong. Send Authorization: Bearer KEY.")
        return
    # A web page can point its own name at loopback, and a proxy can bring in a whole network.
    host = headers.get("host", "")
    if not is_loopback(host[1:].partition("]")[0] if host[:1] == "[" else host.partition(":")[0]):
        raise Refusal(403, f"Without {KEY_VARIABLE}, call this server as localhost or 127.0.0.1.")


def bind(host: str, port: int) -> socket.socket:
    """A socket on this address. It refuses connections until the server is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    # Elsewhere, this option would let two servers share a port.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
    try:
        listener.bind(("127.0.0.1" if host.lower() == "localhost" else host, port))
    except OSError as error:
        listener.close()
        raise OptionError(
            f"Cannot listen on port {port} of {host}: {error.strerror}. Choose another --port or "
            "--host."
        ) from None
    return listener
