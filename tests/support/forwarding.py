"""An app that stores readings, an HTTP server that takes them, and ways to watch forwarding."""

import contextlib
import http.server
import json
import ssl
import threading
from collections import defaultdict
from typing import NamedTuple

from bucketwheel.server import App, Reading
from bucketwheel.server.readings.forwarding.state import ForwardingState
from bucketwheel.server.readings.sqlite_store import SqliteStore
from support.servers import reserve_port
from support.waiting import eventually


def storing_app():
    """It stores the line `DEVICE PAYLOAD`."""
    app = App()

    @app.message
    def store(_, line):
        app.readings.put(Reading(*line.decode().split(" ", 1)))
        return b"OK"

    return app


def store(folder, *readings):
    """As another worker would. Each is a Reading, or its device and payload."""
    with contextlib.closing(SqliteStore(folder / "readings.db", is_shared=True)) as writer:
        writer.write([x if isinstance(x, Reading) else Reading(*x) for x in readings])


def fleet(count, devices=7):
    return [(f"meter-{number % devices}", str(number)) for number in range(count)]


def by_device(pairs):
    payloads = defaultdict(list)
    for device, payload in pairs:
        payloads[device].append(payload)
    return dict(payloads)


def pairs(readings):
    return [(each["device"], each["payload"]) for each in readings]


def figures(folder):
    with contextlib.closing(ForwardingState(folder)) as state:
        return state.figures()


def set_aside(folder):
    """The only target's, as (payload, error)."""
    with contextlib.closing(ForwardingState(folder)) as state:
        (name,) = state.positions.targets()
        kept = state.positions.set_aside(name)
        return [(json.loads(each.reading)["payload"], each.error) for each in kept]


def rewind(folder, position=0):
    with contextlib.closing(ForwardingState(folder)) as state:
        for name in state.positions.targets():
            state.positions.rewind(name, position)


def until(folder, condition):
    """Wait until the figures of every target meet the condition. Returns the first's."""
    with contextlib.closing(ForwardingState(folder)) as state:
        return eventually(lambda: all(map(condition, now := state.figures())) and now)[0]


def caught_up(folder):
    return until(folder, lambda target: target["backlog"] == 0)


def failing(folder):
    return until(folder, lambda target: target["error"])["error"]


class Request(NamedTuple):
    path: str
    headers: dict
    readings: list


class Endpoint:
    """`answer(request)` returns a status, or (status, headers, body). After a 2xx it has them."""

    def __init__(self, tls=None):
        self.answer = lambda request: 204
        self.requests, self.readings = [], []
        self._tls = tls
        self._cleanup = contextlib.ExitStack()

    def __enter__(self):
        self.port = reserve_port(self._cleanup)
        self.url = f"http{'s' if self._tls else ''}://127.0.0.1:{self.port}/in"
        endpoint = self

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_POST(self):
                length = int(self.headers["Content-Length"])
                if len(body := self.rfile.read(length)) < length:  # Its sender was killed.
                    return
                request = Request(self.path, dict(self.headers), json.loads(body))
                endpoint.requests.append(request)
                answer = endpoint.answer(request)
                status, headers, body = (answer, {}, b"") if isinstance(answer, int) else answer
                if 200 <= status < 300:
                    endpoint.readings += request.readings
                self.send_response(status)
                for name, value in {"Content-Length": len(body), **headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body)

            def handle(self):
                with contextlib.suppress(OSError):
                    super().handle()

            def log_message(self, *_):
                pass

        server = http.server.ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        if self._tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self._tls["tls_cert"], self._tls["tls_key"])
            if "tls_client_ca" in self._tls:
                context.load_verify_locations(self._tls["tls_client_ca"])
                context.verify_mode = ssl.CERT_REQUIRED
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        self._cleanup.callback(server.server_close)
        self._cleanup.callback(server.shutdown)
        return self

    def __exit__(self, *_):
        self._cleanup.close()
