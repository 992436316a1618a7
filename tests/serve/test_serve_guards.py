"""Invalid requests get a 4xx status and leave the episode's state unchanged."""

import http.client
import io
import json
import socket
import struct
import time
import zlib
from urllib.parse import urlsplit

import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from adageo_client import Client, ServeError
from adageo_jax.serve.server import Address
from tests.support.serving import (
    TOKEN,
    HashingPolicy,
    compute_direct_logprobs,
    create_random_image,
    encode_test_image,
    read_response,
    send_partial_request,
    send_request,
    start_test_server,
)

PNG, JPEG = create_random_image(0), create_random_image(0, image_format="JPEG")
[EXPECTED_LOGPROBS] = compute_direct_logprobs(HashingPolicy(), "Go.", [PNG])
JSON_HEADERS = {"Content-Type": "application/json"}


def create_png_with_size(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def create_jpeg_with_size(width, height):
    offset = JPEG.index(b"\xff\xc0") + 5
    return JPEG[:offset] + struct.pack(">HH", height, width) + JPEG[offset + 4 :]


def create_many_scan_jpeg():
    content = encode_test_image(Image.new("L", (64, 48)), "JPEG", progressive=True)
    return content[:-2] + content[content.rindex(b"\xff\xda") : -2] * 200 + content[-2:]


def create_animated_png():
    first_frame, second_frame = (Image.new("L", (64, 48), grey) for grey in (0, 9))
    return encode_test_image(first_frame, save_all=True, append_images=[second_frame])


@pytest.fixture(scope="module")
def server():
    with start_test_server() as server:
        yield server


@pytest.fixture
def step_path(server):
    """Yields the URL path of an episode's step 0, and checks afterwards that it still works."""
    with Client(server.url).open("Go.") as episode:
        yield f"/v1/episodes/{episode.id}/steps/0"
        assert episode.step(PNG).logprobs == EXPECTED_LOGPROBS


INVALID_FRAMES = {
    "truncated PNG": (PNG[: len(PNG) // 2], 400, "truncated"),
    "truncated JPEG": (JPEG[:-200], 400, "truncated"),
    "truncated header": (PNG[:20], 400, "cannot read the frame"),
    "PNG bomb": (
        create_png_with_size(5000, 5000),
        400,
        "5000x5000; the limit is 16,777,216 pixels",
    ),
    "huge PNG bomb": (create_png_with_size(10**6, 10**6), 400, "decompression bomb"),
    "JPEG bomb": (create_jpeg_with_size(9000, 9000), 400, "9000x9000; the limit"),
    "JPEG of many scans": (create_many_scan_jpeg(), 400, "over 100 scans"),
    "tiny": (create_random_image(0, (64, 1)), 400, "at least 16 pixels"),
    "animation": (create_animated_png(), 400, "several frames"),
    "empty": (b"", 415, "JPEG or PNG"),
    "BMP": (create_random_image(0, image_format="BMP"), 415, "JPEG or PNG"),
    "form": (b"--boundary\r\n\r\n" + PNG, 415, "not a form"),
}


@pytest.mark.parametrize("name", INVALID_FRAMES)
def test_invalid_frame_is_rejected(server, step_path, name):
    body, expected_status, expected_message = INVALID_FRAMES[name]
    status, problem = send_request(server.url, "POST", step_path, body)
    assert status == expected_status and expected_message in problem["message"]


@given(st.sampled_from(["JPEG", "PNG"]), st.integers(0, 200), st.binary(min_size=1, max_size=4))
def test_corrupt_image_header_causes_no_server_error(server, image_format, offset, corrupt_bytes):
    image = Image.open(io.BytesIO(PNG))
    (exif := Image.Exif()).update({274: 6, 271: "Camera", 282: 72.0})
    content = encode_test_image(image, image_format, exif=exif)
    with Client(server.url).open("Go.") as episode:
        path = f"/v1/episodes/{episode.id}/steps/0"
        upload = content[:offset] + corrupt_bytes + content[offset + len(corrupt_bytes) :]
        status, _ = send_request(server.url, "POST", path, upload)
    assert status in (200, 400, 415)


def test_oversized_body_is_rejected_early(server, step_path):
    for path, length in (step_path, 2**24 + 1), ("/v1/episodes", 2**18 + 1):
        status, problem = read_response(send_partial_request(server.url, path, length))
        assert (status, problem["error"]) == (413, "too_large")
    for path, chunk_count in (step_path, 17), ("/v1/episodes", 1):  # with no Content-Length
        body = iter([bytes(2**20)] * chunk_count)
        assert send_request(server.url, "POST", path, body, **JSON_HEADERS)[0] == 413
    with pytest.raises(ServeError, match="too_large"):
        Client(server.url).request("POST", step_path, bytes(2**24 + 1))


def test_chunked_upload_is_accepted(server, step_path):
    _, answer = send_request(server.url, "POST", step_path, iter([PNG[:100], PNG[100:]]))
    assert answer["logprobs"] == EXPECTED_LOGPROBS


def test_stalled_upload_does_not_block_retry(server, step_path):
    with send_partial_request(server.url, step_path, len(PNG), PNG[:100]):
        assert send_request(server.url, "POST", step_path, PNG)[0] == 200


def test_stalled_request_times_out():
    with start_test_server(upload_seconds=0.3) as server:
        status, problem = read_response(send_partial_request(server.url, "/v1/episodes", 100, b"{"))
        assert (status, problem["error"]) == (408, "too_slow")
        with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), 60) as connection:
            connection.sendall(b"GET /heal")
            assert connection.recv(1) == b""


def test_header_timeout_applies_after_response_but_not_during_step():
    with start_test_server(upload_seconds=0.3) as server:
        path = f"/v1/episodes/{Client(server.url).open('Go.').id}/steps/0"
        server.policy.before_step = lambda rgb: time.sleep(0.5)
        with send_partial_request(server.url, path, len(PNG), PNG) as connection:
            with http.client.HTTPResponse(connection) as response:
                response.begin()
                assert json.loads(response.read())["logprobs"] == EXPECTED_LOGPROBS
            connection.sendall(b"GET /heal")
            assert connection.recv(1) == b""


@pytest.mark.parametrize(
    "body, expected_message",
    [
        ("{", "JSON decode error"),
        ("[" * 100_000, "parsing the body"),
        ("{}", "instruction: Field required"),
        ('{"instruction": 5}', "valid string"),
        ('{"instruction": "Go.", "fov": 69}', "fov: Extra inputs"),
        ('{"instruction": "Go.", "\\ud800": 69}', "unicode"),
        ('{"instruction": "Go.", "hfov": 1.2}', "hfov: Input should be greater"),
        ('{"instruction": "Go.", "hfov": NaN}', "finite"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_open_request_reports_cause(server, body, expected_message):
    status, problem = send_request(server.url, "POST", "/v1/episodes", body, **JSON_HEADERS)
    assert status == 400 and expected_message in problem["message"]
    assert send_request(server.url, "GET", "/v1/info")[1]["open_episodes"] == 0


def test_server_without_token_rejects_browser_requests(server):
    body = json.dumps({"instruction": "Go."})
    for headers in {"Origin": "https://page.test"}, {"Origin": "null"}, {"Host": "page.test:8000"}:
        status, _ = send_request(
            server.url, "POST", "/v1/episodes", body, **JSON_HEADERS, **headers
        )
        assert status == 403
    for host in "localhost:9000", "[::1]:8000", "127.0.0.1":  # as through a tunnel
        assert send_request(server.url, "GET", "/v1/info", Host=host)[0] == 200
    status, problem = send_request(server.url, "POST", "/v1/episodes", body)
    assert status == 400 and "Content-Type: application/json" in problem["message"]
    assert send_request(server.url, "GET", "/docs")[0] == 404
    assert send_request(server.url, "GET", "/v1/episodes")[0] == 405


def test_token_is_required_except_for_health_and_openapi():
    with start_test_server(address=Address(token=TOKEN)) as server:
        episode = Client(server.url, TOKEN).open("Go.")
        path = f"/v1/episodes/{episode.id}"
        requests = [("GET", "/v1/info"), ("POST", "/v1/episodes"), ("POST", f"{path}/steps/0")]
        for authorization in "", TOKEN, f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}0", "Bearer \xfc":
            for method, request_path in *requests, ("DELETE", path):
                assert (
                    send_request(
                        server.url, method, request_path, PNG, Authorization=authorization
                    )[0]
                    == 401
                )
        assert read_response(send_partial_request(server.url, f"{path}/steps/0", 1000))[0] == 401
        assert send_request(server.url, "GET", "/healthz")[0] == 200
        assert send_request(server.url, "GET", "/openapi.json", Host="gpu.test")[0] == 200
        assert episode.step(PNG).logprobs == EXPECTED_LOGPROBS


def test_tls_requires_trusted_certificate(tmp_path):
    authority, certificate, ca_path = trustme.CA(), tmp_path / "server.pem", tmp_path / "ca.pem"
    authority.cert_pem.write_to_path(ca_path)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
    with start_test_server(address=Address(token=TOKEN, certificate=certificate)) as server:
        client = Client(server.url, TOKEN, cafile=str(ca_path))
        assert client.open("Go.").step(PNG).logprobs == EXPECTED_LOGPROBS
        client.close()
        with pytest.raises(ServeError, match="untrusted"):
            Client(server.url, TOKEN).wait_until_ready()


@pytest.mark.parametrize(
    "flags, expected_message",
    [
        (["--host=0.0.0.0"], "needs a token: set ADAGEO_TOKEN"),
        (["--token-file", __file__], "must contain only the token"),
        (["--token-file=missing"], "No such file"),
        (["--tls-key", __file__], "needs --tls-cert"),
        (["--tls-cert", __file__], "a certificate and its key as PEM"),
        (["--record", __file__], "cannot record in"),
        (["--config.motion.turn=90"], "--allow-other-motion"),
        (["--port=70000"], "from 0 to 65,535"),
    ],
)
def test_invalid_flags_are_rejected_before_listening(
    cli, tiny_checkpoint, monkeypatch, flags, expected_message
):
    monkeypatch.delenv("ADAGEO_TOKEN", raising=False)
    monkeypatch.setattr(
        socket, "create_server", lambda *_, **__: pytest.fail("the server opened a socket")
    )
    assert expected_message in cli.error("serve", "--checkpoint", tiny_checkpoint, *flags)


def test_error_names_port_in_use(cli, tiny_checkpoint, server):
    port = urlsplit(server.url).port
    message = cli.error("serve", "--checkpoint", tiny_checkpoint, "--port", port)
    assert f"cannot listen on 127.0.0.1:{port}" in message
