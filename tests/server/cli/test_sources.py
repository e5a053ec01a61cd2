import os
from pathlib import Path

import pytest

from bucketwheel.server.cli.sources import load_settings
from bucketwheel.server.errors import SettingError
from bucketwheel.server.settings import Settings
from support.process import environment


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    monkeypatch.setattr(os, "environ", environment())


@pytest.fixture
def config(tmp_path):
    return tmp_path / "fleet.toml"


def test_the_command_has_a_data_folder_by_default():
    assert load_settings({}, None) == Settings(data_dir=Path("bucketwheel-data"))


def test_a_flag_outranks_a_variable_which_outranks_the_file(config):
    config.write_text("port = 1\nthreads = 1\nbuckets = 1\n")
    os.environ |= {"BUCKETWHEEL_PORT": "2", "BUCKETWHEEL_THREADS": "2", "BUCKETWHEEL_BUCKETS": ""}
    settings = load_settings({"port": "3"}, config)
    assert (settings.port, settings.threads, settings.buckets) == (3, 2, 1)


def test_a_variable_can_name_the_file(config):
    config.write_text("port = 1")
    os.environ["BUCKETWHEEL_CONFIG"] = str(config)
    assert load_settings({}, None).port == 1


@pytest.mark.parametrize(
    "saved",
    [
        b'max_buffered = "2KiB"',
        b"max-buffered = 2048",
        b'\xef\xbb\xbf\r\nMAX_BUFFERED = "2 kib"\r\n\r\n',
    ],
)
def test_a_file_as_people_save_it(config, saved):
    config.write_bytes(saved)
    assert load_settings({}, config).max_buffered == 2048


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"prot = 1", r"prot in \S+fleet.toml is not a setting. Did you mean port\?"),
        (b"threads = 2.5", r"threads in \S+fleet.toml must be a whole number"),
        (b"[server]\nport = 1", r"table \[server\]. Put settings at the top level"),
        (b"min-threads = 1\nmin_threads = 2", "sets min_threads twice"),
        (b"max_buffered = 64MiB", "not TOML.*line 1.*quote text"),
        ("port = 1".encode("utf-16"), "Save it as UTF-8"),
        (None, "Cannot read the config file.*No such file"),
    ],
)
def test_a_bad_file_is_explained(config, saved, message):
    if saved is not None:
        config.write_bytes(saved)
    with pytest.raises(SettingError, match=message):
        load_settings({}, config)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("BUCKETWHEEL_TREADS", r"Did you mean BUCKETWHEEL_THREADS\?"),
        ("BUCKETWHEEL_ZZZ", "BUCKETWHEEL_ZZZ is not a setting. Unset it"),
        ("BUCKETWHEEL_THREADS", "BUCKETWHEEL_THREADS must be a whole number"),
    ],
)
def test_a_bad_variable_is_explained(key, message):
    os.environ[key] = "2.5"
    with pytest.raises(SettingError, match=message):
        load_settings({}, None)


@pytest.mark.parametrize("service", ["", "_ADMIN", "_NODE", "_SERVICE", "_EU_1"])
def test_the_variables_of_a_kubernetes_service_are_ignored(service):
    variables = {
        "SERVICE_HOST": "10.0.0.11",
        "SERVICE_PORT": "7451",
        "SERVICE_PORT_DEVICES_TLS": "7451",
        "PORT": "tcp://10.0.0.11:7451",
        "PORT_7451_TCP": "tcp://10.0.0.11:7451",
        "PORT_7451_TCP_PROTO": "tcp",
        "PORT_7451_TCP_PORT": "7451",
        "PORT_5027_UDP_ADDR": "fd00::11",
    }
    os.environ |= {f"BUCKETWHEEL{service}_{key}": text for key, text in variables.items()}
    os.environ["BUCKETWHEEL_THREADS"] = "3"
    assert load_settings({}, None) == Settings(data_dir=Path("bucketwheel-data"), threads=3)


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("BUCKETWHEEL_PORT", "10.0.0.11:7451"),
        ("BUCKETWHEEL_PORT", "http://10.0.0.11:7451"),
        ("BUCKETWHEEL_ADMN_PORT", "7451"),
        ("BUCKETWHEEL_SERVER_HOST", "10.0.0.11"),
        ("BUCKETWHEEL_PORT_TCP", "7451"),
        ("BUCKETWHEEL_HOTS", "tcp://10.0.0.11:7451"),
    ],
)
def test_a_slip_that_resembles_a_service_variable_is_refused(key, text):
    os.environ |= {"BUCKETWHEEL_SERVICE_HOST": "10.0.0.11", key: text}
    with pytest.raises(SettingError, match=rf"{key} (is not a setting|must be)"):
        load_settings({}, None)
