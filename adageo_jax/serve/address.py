"""The listening address and credentials, which are validated before JAX is imported."""

import ipaddress
import os
import re
import socket
import ssl
from pathlib import Path
from typing import NamedTuple

from adageo_jax.core.errors import InputError

TOKEN_VARIABLE = "ADAGEO_TOKEN"


class Address(NamedTuple):
    host: str = "127.0.0.1"
    port: int = 0  # 0 selects any free port
    token: str | None = None
    certificate: Path | None = None
    key: Path | None = None


def read_token(path: Path | None) -> str | None:
    """Reads the token from `path` or the environment; other users could see it in an argument."""
    text = path.read_text("utf-8-sig", "replace") if path else os.environ.get(TOKEN_VARIABLE)
    if text is not None and not re.fullmatch("[!-~]{16,512}", text.strip()):
        raise InputError(
            f"{path or TOKEN_VARIABLE} must contain only the token: 16 to 512 ASCII characters "
            "with no space, such as the output of `openssl rand -hex 16`"
        )
    return text and text.strip()


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def open_listening_socket(address: Address) -> socket.socket:
    try:
        if address.certificate:
            tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls_context.load_cert_chain(address.certificate, address.key)
    except OSError as error:
        raise InputError(
            f"cannot use {address.certificate} and {address.key or 'the key in it'} for TLS, "
            f"which needs a certificate and its key as PEM: {error.strerror}"
        ) from None
    try:
        candidates = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        family, *_, endpoint = min(candidates)  # prefers IPv4 if the host also has IPv6
        if address.token is None and not is_loopback(str(endpoint[0])):
            raise InputError(
                f"--host={address.host} is not a loopback address, so it needs a token: "
                f"set {TOKEN_VARIABLE} or pass --token-file"
            )
        return socket.create_server(endpoint, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {address.host}:{address.port}: {error}") from None
