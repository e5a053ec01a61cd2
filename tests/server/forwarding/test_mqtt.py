import contextlib
import os
from urllib.parse import quote, unquote

import pytest

from support.forwarding import caught_up, failing, fleet, pairs, set_aside, store, until
from support.mosquitto import PASSWORD, USER, Mosquitto
from support.waiting import eventually


def received(mosquitto, count):
    eventually(lambda: len(mosquitto.messages) >= count)
    return pairs(mosquitto.readings)


def secure_url(mosquitto, password=PASSWORD):
    login = f"{USER}:{quote(password, safe='')}"
    return f"mqtts://{login}@127.0.0.1:{mosquitto.tls_port}/t?ca_file={mosquitto.ca_file}"


def test_each_reading_is_a_message(forwarding, mosquitto, tmp_path):
    forwarding(f"{mosquitto.url}/site/{{device}}/up")
    store(tmp_path, *fleet(300))
    assert received(mosquitto, 300) == fleet(300)
    topic, reading = mosquitto.messages[8]
    assert (topic, reading["id"], len(reading["source"])) == ("site/meter-1/up", 9, 16)


def test_an_id_stays_one_level_of_the_topic(forwarding, mosquitto, tmp_path):
    ids = ["a/b", "#", "+", "$SYS", "a%2Fb", "nul\0", "new\nline", "\uffff", "é", "{device}"]
    forwarding(f"{mosquitto.url}/{{device}}")
    store(tmp_path, ("", "empty"), ("é" * 20_000, "long"), *((id, "x") for id in ids))
    assert caught_up(tmp_path)["set_aside"] == 2
    assert received(mosquitto, len(ids)) == [(id, "x") for id in ids]
    assert [unquote(topic) for topic, _ in mosquitto.messages] == ids
    assert not set("/#+$") & set("".join(topic for topic, _ in mosquitto.messages))


def test_tls_and_a_password(forwarding, mosquitto, tmp_path):
    forwarding(secure_url(mosquitto))
    store(tmp_path, *fleet(200), ("large", "x" * 3_000_000))
    assert received(mosquitto, 201) == [*fleet(200), ("large", "x" * 3_000_000)]


def test_a_wrong_password_is_named_and_not_shown(forwarding, mosquitto, tmp_path, caplog):
    forwarding(secure_url(mosquitto, "hunter2"))
    store(tmp_path, ("a", "1"))
    assert failing(tmp_path) == "the broker refused the connection: Not authorized"
    assert "Not authorized" in caplog.text and "hunter2" not in caplog.text


def test_an_unknown_certificate_is_refused(forwarding, mosquitto, tmp_path):
    forwarding(secure_url(mosquitto).partition("?")[0])
    store(tmp_path, ("a", "1"))
    assert "CERTIFICATE_VERIFY_FAILED" in failing(tmp_path)


def test_a_topic_that_is_not_allowed_is_an_outage(forwarding, tmp_path):
    with Mosquitto(tmp_path, acl="other") as mosquitto:
        forwarding(f"{mosquitto.url}/t")
        store(tmp_path, *fleet(5))
        until(tmp_path, lambda x: x["error"] == "the broker refused a message: Not authorized")
        mosquitto.allow("t")
        assert caught_up(tmp_path)["set_aside"] == 0
        assert received(mosquitto, 5)[-5:] == fleet(5)


@pytest.mark.parametrize("limit", ["max_packet_size 1000", "message_size_limit 1000"])
def test_a_message_that_is_too_large_is_set_aside(forwarding, tmp_path, limit):
    with Mosquitto(tmp_path, limit) as mosquitto:
        forwarding(f"{mosquitto.url}/t")
        store(tmp_path, *fleet(100)[:40], ("meter-1", "x" * 1000), *fleet(100)[40:])
        caught_up(tmp_path)
        assert [payload for payload, _ in set_aside(tmp_path)] == ["x" * 1000]
        eventually(lambda: fleet(100)[-1] in pairs(mosquitto.readings))
        arrived = pairs(mosquitto.readings)
        if limit.startswith("message"):  # It closes the connection, so confirmations can be lost.
            arrived = list(dict.fromkeys(arrived))
        assert arrived == fleet(100)


def test_it_recovers_from_a_crash_of_the_broker(forwarding, mosquitto, tmp_path):
    forwarding(f"{mosquitto.url}/t")
    store(tmp_path, *fleet(20)[:10])
    caught_up(tmp_path)
    received(mosquitto, 10)
    mosquitto.crash()
    store(tmp_path, *fleet(20)[10:])
    assert "refused" in failing(tmp_path)
    mosquitto.start()
    assert caught_up(tmp_path)["position"] == 20
    store(tmp_path, ("last", "1"))  # The subscriber may have come back after those.
    eventually(lambda: ("last", "1") in pairs(mosquitto.readings))


def test_it_works_with_over_a_thousand_descriptors_open(forwarding, mosquitto, tmp_path):
    forwarding(f"{mosquitto.url}/t")
    with contextlib.ExitStack() as opened:
        for _ in range(1100):
            opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        store(tmp_path, *fleet(50))
        assert received(mosquitto, 50) == fleet(50)
