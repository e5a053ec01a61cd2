"""Reaching a test server's admin API, and ids that are awkward to show."""

import http.client
from contextlib import closing
from urllib.parse import unquote

from bucketwheel.server import Accept, App
from support.apps import echo
from support.waiting import PATIENCE

AWKWARD_IDS = [
    "a/b/../c",
    "..",
    " two words+%41&id=x#?",
    "[bold red]x[/] [/nothing] :smile: {pid}",
    "\x1b[2J\x1b]0;title\x07\x9b\r\n\u202e",
    "lone\udc80",
    "電表",
    "\U0001f4a7" * 1024,
]


def app_of_any_id(gate=None):
    """An echo app whose first line is the id, percent-encoded so that it can be any text."""
    app = App()
    app.login(lambda _, frame: Accept(unquote(frame.decode(), errors="surrogatepass"), reply=b"OK"))
    echo(app, gate)
    return app


def get(url, path, method="GET"):
    """Ask at the health port. Returns the status and the text."""
    address = url.removeprefix("http://")
    with closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def fetch(server, path, *, method="GET", body=None, authorization=...):
    """Ask at the admin port without the product's client. Returns the status and the text."""
    if authorization is ...:
        authorization = f"Bearer {(server.settings.data_dir / 'admin.token').read_text().strip()}"
    address = server.admin_url.removeprefix("http://")
    with closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        headers = {} if authorization is None else {"Authorization": authorization}
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
