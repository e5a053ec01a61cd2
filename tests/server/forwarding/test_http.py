import base64
import time
from email.utils import formatdate

import pytest

from bucketwheel.server import Reading
from bucketwheel.server.readings.forwarding.to_http import retry_after
from support.certificates import write_authority
from support.forwarding import Endpoint, caught_up, failing, fleet, pairs, set_aside, store, until
from support.waiting import eventually


def test_it_posts_an_array_with_every_field(forwarding, endpoint, tmp_path):
    forwarding(endpoint.url)
    fix = {
        "latitude": 1.5,
        "longitude": -2.5,
        "time": 9.0,
        "data": {"speed": 3},
        "kind": "alarm",
    }
    store(tmp_path, Reading("van", b"\xff\0", protocol="gt06", received_at=10.0, **fix), ("a", "é"))
    caught_up(tmp_path)

    ((path, headers, (first, second)),) = endpoint.requests
    assert (path, headers["Content-Type"]) == ("/in", "application/json")
    assert "Authorization" not in headers
    assert len(second["source"]) == 16
    assert (second["id"], second["payload"], second["kind"]) == (2, "é", None)
    assert first == fix | {
        "source": second["source"],
        "id": 1,
        "device": "van",
        "protocol": "gt06",
        "received_at": 10.0,
        "payload": None,
        "payload_base64": "/wA=",
    }


@pytest.mark.parametrize(
    ("login", "query", "header"),
    [
        ("me:a%2Fb@", "", f"Basic {base64.b64encode(b'me:a/b').decode()}"),
        (":t0ken@", "", "Bearer t0ken"),
        ("", "?password_env=SOME_TOKEN", "Bearer from-variable"),
    ],
)
def test_credentials(forwarding, endpoint, tmp_path, monkeypatch, login, query, header):
    monkeypatch.setenv("SOME_TOKEN", "from-variable")
    forwarding(endpoint.url.replace("//", f"//{login}") + query)
    store(tmp_path, ("a", "1"))
    assert caught_up(tmp_path)["target"] == endpoint.url
    assert [(x.path, x.headers["Authorization"]) for x in endpoint.requests] == [("/in", header)]


def test_a_renewed_token_needs_no_restart(forwarding, endpoint, tmp_path):
    (token := tmp_path / "token").write_text("old\r\n")
    endpoint.answer = lambda x: 200 if x.headers["Authorization"] == "Bearer new" else 401
    forwarding(f"{endpoint.url}?password_file={token}")
    store(tmp_path, ("a", "1"))
    assert failing(tmp_path) == "HTTP 401 Unauthorized"
    token.write_text("new\n")
    recovered = until(tmp_path, lambda x: not x["backlog"] and not x["error"])
    assert recovered["last_error"] == "HTTP 401 Unauthorized"


def test_a_signed_query_is_sent_as_typed(forwarding, endpoint, tmp_path):
    forwarding(f"{endpoint.url}?v=a,b&sig=x%2Fy%3D")
    store(tmp_path, ("a", "1"))
    assert caught_up(tmp_path)["target"] == f"{endpoint.url}?v=a,b"
    assert endpoint.requests[0].path == "/in?v=a,b&sig=x%2Fy%3D"


@pytest.mark.parametrize("status", [400, 413, 422])
def test_a_refused_reading_is_set_aside_alone(forwarding, endpoint, tmp_path, status):
    endpoint.answer = lambda x: (status, {}, b"no\n37") if ("meter-2", "37") in pairs(x[2]) else 200
    forwarding(endpoint.url)
    store(tmp_path, *fleet(100))
    assert caught_up(tmp_path)["set_aside"] == 1
    assert pairs(endpoint.readings) == [each for each in fleet(100) if each[1] != "37"]
    ((payload, error),) = set_aside(tmp_path)
    assert payload == "37" and error.startswith(f"HTTP {status} ") and error.endswith(" no 37")


def test_a_batch_that_is_only_too_large_is_split(forwarding, endpoint, tmp_path):
    endpoint.answer = lambda request: 413 if len(request.readings) > 10 else 200
    forwarding(endpoint.url)
    store(tmp_path, *fleet(100))
    assert caught_up(tmp_path)["set_aside"] == 0
    assert pairs(endpoint.readings) == fleet(100)


@pytest.mark.parametrize("status", [302, 307, 403, 404, 500])
def test_any_other_answer_is_an_outage(forwarding, endpoint, tmp_path, status):
    endpoint.answer = lambda _: (status, {"Location": "/elsewhere"}, b"")
    forwarding(endpoint.url)
    store(tmp_path, *fleet(5))
    eventually(lambda: len(endpoint.requests) >= 3)
    endpoint.answer = lambda _: 200
    assert caught_up(tmp_path)["set_aside"] == 0
    assert {(x.path, len(x.readings)) for x in endpoint.requests} == {("/in", 5)}


def test_a_2xx_confirms_even_if_its_body_breaks_off(forwarding, endpoint, tmp_path):
    endpoint.answer = lambda _: (200, {"Content-Length": 100, "Connection": "close"}, b"short")
    forwarding(endpoint.url)
    store(tmp_path, ("a", "1"))
    caught_up(tmp_path)
    assert len(endpoint.requests) == 1


def test_retry_after_is_honoured(forwarding, endpoint, tmp_path):
    endpoint.answer = lambda _: (429, {"Retry-After": 600}, b"")
    forwarding(endpoint.url)
    store(tmp_path, ("a", "1"))
    assert failing(tmp_path) == "HTTP 429 Too Many Requests; retry in 600 s"
    assert len(endpoint.requests) == 1


def test_the_forms_of_retry_after():
    assert retry_after(formatdate(time.time() + 100, usegmt=True)) == pytest.approx(100, abs=20)
    assert [retry_after(x) for x in ("7", "0", "-3", "9" * 30)] == [7, 0.1, 0.1, 3600]
    assert [retry_after(x) for x in ("", "soon", "nan")] == [None] * 3


def test_https_checks_the_certificate(forwarding, tmp_path, tls_settings):
    with Endpoint(tls_settings) as endpoint:
        trusting = f"{endpoint.url}?ca_file={write_authority(tmp_path)}"
        forwarding(endpoint.url, trusting)
        store(tmp_path, ("a", "1"))
        doubting = until(tmp_path, lambda x: x["error"] or x["position"])
        assert "CERTIFICATE_VERIFY_FAILED" in doubting["error"]
        assert [each.path for each in endpoint.requests] == ["/in"]


def test_a_client_certificate(forwarding, tmp_path, tls_settings):
    authority = write_authority(tmp_path)
    with Endpoint(tls_settings | {"tls_client_ca": authority}) as endpoint:
        without = f"{endpoint.url}?ca_file={authority}"
        files = "&cert_file={tls_cert}&key_file={tls_key}".format_map(tls_settings)
        forwarding(without, without + files)
        store(tmp_path, ("a", "1"))
        assert until(tmp_path, lambda x: x["error"] or x["position"])["position"] == 0
        assert [each.path for each in endpoint.requests] == ["/in"]


def test_no_secret_is_shown_even_if_the_server_quotes_it(forwarding, endpoint, tmp_path, caplog):
    def quote(request):
        said = f"{request.path} {request.headers['Authorization']} hunter2"
        return 400 if len(endpoint.requests) > 1 else 500, {}, said.encode()

    endpoint.answer = quote
    server = forwarding(endpoint.url.replace("//", "//me:hunter2@") + "?api_key=sw0rdfish")
    store(tmp_path, ("a", "1"))
    refused = until(tmp_path, lambda target: target["set_aside"] and target["last_error"])
    assert "Basic ***" in refused["last_error"]
    assert server.server.stop()
    kept = caplog.text.encode() + b"".join(x.read_bytes() for x in tmp_path.glob("forward*"))
    for secret in b"hunter2", b"sw0rdfish", base64.b64encode(b"me:hunter2"):
        assert secret not in kept
