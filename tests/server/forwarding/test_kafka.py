import pytest

from bucketwheel.server import SettingError
from support.forwarding import by_device, caught_up, failing, fleet, pairs, set_aside, store

NOT_ENOUGH_REPLICAS, TOPIC_AUTHORIZATION_FAILED, INVALID_RECORD = 19, 29, 87


def received(kafka):
    return by_device(pairs(reading for _, reading in kafka.messages()))


def test_each_reading_is_a_message_keyed_by_its_device(kafka, forwarding, tmp_path):
    forwarding(kafka.url)
    store(tmp_path, *fleet(500))
    caught_up(tmp_path)
    assert received(kafka) == by_device(fleet(500))
    assert all(key == x["device"] and x["id"] and x["source"] for key, x in kafka.messages())


@pytest.mark.slow
@pytest.mark.parametrize("code", [NOT_ENOUGH_REPLICAS, TOPIC_AUTHORIZATION_FAILED, INVALID_RECORD])
def test_a_failed_request_loses_and_reorders_nothing(kafka, forwarding, tmp_path, code):
    kafka.fail_next(code)
    forwarding(f"{kafka.url}?batch.num.messages=20")
    store(tmp_path, *fleet(500))
    assert caught_up(tmp_path)["set_aside"] == 0
    firsts = {device: list(dict.fromkeys(each)) for device, each in received(kafka).items()}
    assert firsts == by_device(fleet(500))


@pytest.mark.slow
def test_a_reading_that_the_broker_refuses_alone_is_set_aside(kafka, forwarding, tmp_path):
    kafka.fail_next(INVALID_RECORD)
    forwarding(kafka.url)
    store(tmp_path, ("a", "bad"))
    caught_up(tmp_path)
    store(tmp_path, ("a", "good"))
    caught_up(tmp_path)
    assert [payload for payload, _ in set_aside(tmp_path)] == ["bad"]
    assert received(kafka) == {"a": ["good"]}


def test_a_message_that_is_too_large_is_set_aside_with_no_repeats(kafka, forwarding, tmp_path):
    forwarding(f"{kafka.url}?message.max.bytes=2000")
    store(tmp_path, *fleet(60)[:25], ("meter-1", "x" * 2000), *fleet(60)[25:])
    caught_up(tmp_path)
    ((payload, error),) = set_aside(tmp_path)
    assert payload == "x" * 2000 and "too large" in error
    assert received(kafka) == by_device(fleet(60))


@pytest.mark.slow
def test_an_outage_is_reported_and_repeats_nothing(kafka, forwarding, tmp_path):
    forwarding(kafka.url)
    store(tmp_path, *fleet(100)[:50])
    caught_up(tmp_path)
    kafka.crash()
    store(tmp_path, *fleet(100)[50:])
    assert "Connection refused" in failing(tmp_path)
    kafka.start()
    caught_up(tmp_path)
    assert received(kafka) == by_device(fleet(100))


@pytest.mark.slow
def test_a_login_goes_only_over_tls_and_is_not_shown(kafka, forwarding, tmp_path, caplog, capfd):
    server = forwarding(kafka.url.replace("//", "//me:hunter2@") + "?debug=all")
    store(tmp_path, ("a", "1"))
    assert "sasl_ssl://" in (error := failing(tmp_path))
    assert server.server.stop()
    assert "hunter2" not in error + caplog.text + "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("/{device}", "must end with a topic"),
        ("?acks=0", "acks cannot be changed"),
        ("?delivery.timeout.ms=5", "cannot be changed"),
        ("?lingre.ms=1", "No such configuration property"),
    ],
)
def test_a_wrong_url_stops_the_start(kafka, forwarding, ending, cause):
    with pytest.raises(SettingError, match=cause):
        forwarding(kafka.url + ending)
