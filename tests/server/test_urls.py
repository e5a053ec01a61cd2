import pytest

from bucketwheel.server import SettingError, Settings, StartupError
from bucketwheel.server.urls import ServiceUrl


@pytest.mark.parametrize(
    "typed",
    [
        "postgresql://me:s3c%2Fret@db:5433/fleet?sslmode=require",
        "PostgreSQL://me@db:5433/fleet?sslmode=require&password=s3c%2Fret",
        "postgresql://me@db:5433/fleet?password_env=DB_PASSWORD&sslmode=require",
        "postgresql://me@db:5433/fleet?sslmode=require&password_file=saved",
    ],
)
def test_a_password_is_used_and_never_shown(typed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DB_PASSWORD", "s3c/ret")
    (tmp_path / "saved").write_bytes(b"\xef\xbb\xbfs3c/ret\r\n")
    settings = Settings(store=typed)
    url = settings.store
    assert url.scrub("bad s3c/ret, or s3c%2Fret") == "bad ***, or ***"
    assert (url.user, url.password(), url.options) == ("me", "s3c/ret", {"sslmode": "require"})
    assert str(url) == url.without_login == "postgresql://db:5433/fleet?sslmode=require"
    assert "s3c" not in repr(settings)


def test_a_token_in_the_query_is_passed_on_and_never_shown():
    url = ServiceUrl("https://example.org/in?site=7&api_key=s3cret")
    assert (str(url), url.scrub("key s3cret")) == ("https://example.org/in?site=7", "key ***")
    assert url.without_login.endswith("?site=7&api_key=s3cret")


@pytest.mark.parametrize(
    "typed",
    [
        "postgresql://me:12/s3cret@db/fleet",
        "postgresql://me:12?s3cret@db/fleet",
        "postgresql://me:12#s3cret@db/fleet",
        "postgresql://me:s3cret/fleet",
        "postgresql://me:[s3cret@db/fleet",
        "postgresql://me:s3cret@db/fleet?password_env=A",
        "postgresql://me@db/fleet?password=a&s3cret",
        "postgresql:/me:s3cret@db/fleet",
        "mysql://me:s3cret@db/fleet",
        "host=db password=s3cret",
        ["postgresql://me:s3cret@db/fleet"],
    ],
)
def test_a_malformed_url_is_refused_without_being_shown(typed):
    with pytest.raises(SettingError, match="store must be a URL such as") as raised:
        Settings(store=typed)
    assert "s3cret" not in str(raised.value)


def test_a_password_file_is_read_at_each_use(tmp_path):
    url = ServiceUrl(f"postgresql://db/fleet?password_file={tmp_path}/saved")
    with pytest.raises(StartupError, match="password_file of postgresql://db/fleet: No such"):
        url.password()
    for password in "first", "second":
        (tmp_path / "saved").write_text(password)
        assert url.password() == password
    assert url.scrub("first second") == "*** ***"
