"""A blocking client of a server's admin API.

Each call makes its own connection, so any thread may call, and a restart of the server does no
harm. It needs only the standard library, uses no proxy and follows no redirect.
"""

import http.client
import json
import os
import socket
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack
from urllib.parse import urlencode, urlsplit

from bucketwheel.clients.admin_files import is_token, socket_address
from bucketwheel.clients.tap import TapEvents

TIMEOUT_SECONDS = 10.0
ELECTION_SECONDS = 30.0  # A cluster may hold a request about a job while it finds a new leader.
LONGEST_WAIT_SECONDS = 3600  # For a device's answer.
LISTING_SECONDS = 60  # A node hears from all the others before it writes anything.
LONGEST_PAGE, LARGEST_OFFSET = 1000, 10_000  # Of devices. The server sorts that many at a time.
QUIET_SECONDS = 20  # A stream with nothing to say sends an empty line more often than this.
CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}

Json = dict[str, Any]


class AdminError(Exception):
    """The message is one line that names the cause."""


class NoServer(AdminError, ConnectionError):
    """Nothing listens there."""


class HungUp(AdminError):
    """The server closed the connection without answering."""


class Refused(AdminError):
    """The server answered, with an error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Partial(Refused):
    """Some nodes of a cluster did not answer. `found` is what the others had."""

    def __init__(self, message: str, status: int, found: Any, missing: list[Json]) -> None:
        super().__init__(message, status)
        self.found = found
        self.missing = missing  # Each has a `node` and an `error`.


def comparable(before: Json, after: Json) -> list[tuple[Json, Json]]:
    """From two statuses, those of each process that lived through both. Only their totals rise."""
    earlier = {(each["pid"], each.get("node")): each for each in before.get("workers", [before])}
    return [
        (old, new)
        for new in after.get("workers", [after])
        if (old := earlier.get((new["pid"], new.get("node"))))
        and new["uptime_seconds"] > old["uptime_seconds"]
    ]


class Changes(TypedDict, total=False):
    """The settings that a running server can change."""

    paradigm: str | None
    threads: int | str | None
    min_threads: int | str | None
    objects_per_thread: int | str | None
    strategy: str | None
    max_wait: float | str | None
    ageing: float | str | None


class AdminClient:
    """Calls the admin API of a running server. Each method blocks, and may raise AdminError."""

    def __init__(
        self,
        data_dir: str | os.PathLike[str] | None = None,
        *,
        url: str | None = None,
        token: str | None = None,
        timeout: float = TIMEOUT_SECONDS,
    ) -> None:
        """Give the data folder of a server on this machine, or an admin URL and its token."""
        if (data_dir is None) == (url is None):
            raise ValueError("Give either a data folder or a URL.")
        if token is not None and not is_token(token):
            raise ValueError("The admin token must be one word of printable ASCII.")
        self._place = _Url(url) if url is not None else _Folder(Path(data_dir or ""))
        self._headers = {} if token is None else {"Authorization": f"Bearer {token}"}
        self._timeout = timeout

    def status(self) -> Json:
        """What `bucketwheel status --json` prints."""
        return dict(self.request("GET", "/status"))

    def capabilities(self) -> Json:
        """This client's `access`, and the server's `paradigms`, `strategies` and `silent_after`."""
        return dict(self.request("GET", "/capabilities"))

    def histograms(self) -> Json:
        """The counts of waiting times and handler times, with their buckets' bounds."""
        return dict(self.request("GET", "/histograms"))

    def cluster(self) -> Json:
        """The nodes and the leader. Raises Refused, with 404, if the server is in no cluster."""
        return dict(self.request("GET", "/cluster"))

    def devices(
        self,
        match: str | None = None,
        *,
        state: Literal["online", "offline"] | None = None,
        silent_for: float | None = None,
    ) -> list[Json]:
        """The known devices that match the glob, and have sent nothing for that many seconds.

        Raises Partial rather than leave out a node's. So do device(), refused() and busiest().
        """
        given = {"match": match, "state": state, "silent_for": silent_for}
        query = {name: value for name, value in given.items() if value is not None}
        return list(self.request("GET", "/devices", query, takes=LISTING_SECONDS))

    def devices_page(
        self,
        match: str | None = None,
        *,
        state: Literal["online", "offline"] | None = None,
        silent_for: float | None = None,
        sort: str = "id",
        offset: int = 0,
        limit: int = 50,
    ) -> Json:
        """Some of those `devices`, and their `total`. A sort of "-frames" is highest first."""
        given = {"match": match, "state": state, "silent_for": silent_for}
        query: Json = {name: value for name, value in given.items() if value is not None}
        query |= {"sort": sort, "offset": offset, "limit": limit}
        return dict(self.request("GET", "/devices/page", query, takes=LISTING_SECONDS))

    def readings(self, id: str, *, last: int = 100) -> list[Json]:
        """A device's latest, oldest first, as `bucketwheel readings --json` prints them."""
        query = {"id": id, "last": last}
        return list(self.request("GET", "/readings", query, takes=LISTING_SECONDS))

    def readings_csv(self, id: str) -> Generator[bytes, None, None]:
        """All of a device's, in pieces. A refusal is raised before this returns."""
        return self._stream("/readings.csv", {"id": id}, LISTING_SECONDS)

    def refused(self) -> list[Json]:
        """The logins that were turned away lately, oldest first."""
        return list(self.request("GET", "/refused"))

    def forget(self, id: str) -> None:
        """Remove an offline device from the known devices. Its readings stay."""
        self.request("POST", "/forget", {"id": id})

    def forget_node(self, name: str) -> None:
        """Give up the devices that are known only to a node that has left the cluster for good."""
        self.request("POST", "/forget", {"node": name})

    def device(self, id: str) -> Json:
        """One known device. Raises Refused, with 404, for any other id."""
        return dict(self.request("GET", "/device", {"id": id}))

    def busiest(self, *, seconds: float = 1.0, limit: int = 10) -> list[Json]:
        """Watch for that long, and return the devices that had most frames handled or waiting."""
        query = {"seconds": seconds, "limit": limit}
        return list(self.request("GET", "/busiest", query, takes=seconds))

    def trace(self, *, seconds: float = 2.0) -> Json:
        """Record for that long, and return what `bucketwheel trace --json` prints."""
        takes = min(max(0, seconds), LONGEST_WAIT_SECONDS) + LISTING_SECONDS
        trace = dict(self.request("GET", "/trace", {"seconds": seconds}, takes=takes))
        trace["turns"].sort(key=lambda turn: turn["started_at"])
        return trace

    def events(self) -> Generator[Json, None, None]:
        """Each device that comes online or goes offline from now on, and any report of a gap.

        It has subscribed when it returns, and ends when the server stops. close() it to leave.
        """

        def parsed() -> Generator[Json, None, None]:
            with closing(self._stream("/events", None, QUIET_SECONDS)) as pieces:
                yield {}
                rest = b""
                for data in pieces:
                    *lines, rest = (rest + data).split(b"\n")
                    with self._explaining():
                        events = list(map(json.loads, filter(None, lines)))
                    yield from events

        events = parsed()
        next(events)
        return events

    def disconnect(self, id: str) -> Json:
        """Close the device's connections, once what has arrived is handled."""
        return dict(self.request("POST", "/disconnect", {"id": id}))

    def send(
        self,
        id: str,
        data: str | bytes,
        *,
        wait: float | None = None,
        match: str | bytes | None = None,
    ) -> bytes | None:
        """Send a frame. Given seconds to `wait`, return the next that starts with `match`.

        That frame skips the handler, but only if `match` is given.
        """
        if match is not None and isinstance(match, str) != isinstance(data, str):
            raise TypeError("data and match must both be str, or both bytes")
        body: Json = {"hex": not isinstance(data, str), "wait": wait}
        for name, value in ("data", data), ("match", match):
            body[name] = value if isinstance(value, str | None) else value.hex()
        answer = self.request("POST", "/send", {"id": id}, body=body, takes=wait or 0)["answer_hex"]
        return None if answer is None else bytes.fromhex(answer)

    def change(self, /, **settings: Unpack[Changes]) -> Json:
        """Return the status once it is done. None puts a setting back to its default."""
        return dict(self.request("PATCH", "/settings", body=settings, takes=None))

    def submit_job(self, name: str, parameters: Json | None = None, **options: object) -> Json:
        """The options are the flags of `bucketwheel job submit`, such as devices and dry_run."""
        body = {"name": name, "parameters": parameters, **options}
        return dict(self.request("POST", "/jobs", body=body, takes=None))

    def job_templates(self) -> list[Json]:
        """What can be submitted, each with its `parameters`."""
        return list(self.request("GET", "/jobs/templates"))

    def jobs(self, last: int | None = None) -> list[Json]:
        """Every job, or from the `last` newest on. The oldest is first."""
        query = {} if last is None else {"last": last}
        return list(self.request("GET", "/jobs", query, takes=ELECTION_SECONDS))

    def job(self, id: int) -> Json:
        """Without its partitions."""
        return dict(self.request("GET", f"/jobs/{id}", takes=ELECTION_SECONDS))

    def partitions(self, id: int, state: str | None = None) -> Iterator[Json]:
        """Those of a job, or those in one state, fetched a page at a time."""
        query: Json = {"first": 0} if state is None else {"first": 0, "state": state}
        while query["first"] is not None:
            page = self.request("GET", f"/jobs/{id}/partitions", query, takes=ELECTION_SECONDS)
            yield from page["partitions"]
            query["first"] = page["next"]

    def stop_job(self, id: int) -> Json:
        """Start no more of its partitions, until resume_job()."""
        return dict(self.request("POST", f"/jobs/{id}/stop", takes=ELECTION_SECONDS))

    def resume_job(self, id: int) -> Json:
        """Let a stopped job go on."""
        return dict(self.request("POST", f"/jobs/{id}/resume", takes=ELECTION_SECONDS))

    def cancel_job(self, id: int) -> Json:
        """Start no more of its partitions, ever."""
        return dict(self.request("POST", f"/jobs/{id}/cancel", takes=None))

    def restart_job(self, id: int) -> Json:
        """Run again the partitions that did not succeed."""
        return dict(self.request("POST", f"/jobs/{id}/restart", takes=None))

    def tap(self, devices: str | None = None, *, peer: str | None = None) -> TapEvents:
        """Start to tap the devices that match a glob, or all. Iterate over it for the events."""
        return TapEvents(self.request, devices, peer)

    def failed_frames(
        self, *, device: str | None = None, ids: Sequence[int] = (), after: int = 0
    ) -> Iterator[Json]:
        """Oldest first, from above the id `after`: all, a device's, or those with these ids."""
        query: Json = {"ids": list(ids), "after": after} | (
            {} if device is None else {"device": device}
        )
        while query["after"] is not None:
            page = self.request("GET", "/failed", query=query)
            yield from page["frames"]
            query["after"] = page["next"]

    def retry_failed(self, *, device: str | None = None, ids: Sequence[int] = ()) -> Json:
        """Run them again, however long that takes. Returns how many were `handled` or `failed`."""
        counts, asked = {"handled": 0, "failed": 0}, {"device": device, "ids": ids, "after": 0}
        is_first_pass = True
        while asked["after"] is not None:
            page = self.request("POST", "/failed/retry", body=asked, takes=None)
            counts = {name: count + page[name] for name, count in counts.items()}
            if page["next"] is None and is_first_pass and not counts["failed"]:
                # All went well, so go on with any that a paused device has added meanwhile.
                asked |= {"after": page["up_to"], "up_to": None}
                is_first_pass = False
            else:
                asked |= {"after": page["next"], "up_to": page["up_to"]}
        return counts

    def drop_failed(self, *, device: str | None = None, ids: Sequence[int] = ()) -> int:
        asked = {"device": device, "ids": ids}
        return int(self.request("POST", "/failed/drop", body=asked, takes=None)["dropped"])

    def skip_suspects(self) -> int:
        """Set aside the frames that fail alone in a sink. Returns how many."""
        return int(self.request("POST", "/failed/skip")["skipped"])

    def request(
        self,
        method: str,
        path: str,
        query: Json | None = None,
        *,
        body: object = None,
        takes: float | None = 0,
    ) -> Any:
        """`takes` is added to the time-out for the answer. None waits as long as it takes."""
        headers = self._headers | {"Content-Type": "application/json"}
        with self._explaining(), closing(self._place.connect(self._timeout)) as connection:
            connection.sock.settimeout(None if takes is None else self._timeout + takes)
            text = None if body is None else json.dumps(body).encode()
            connection.request(method, self._target(path, query), text, headers)
            response = connection.getresponse()
            answer = json.loads(response.read())
        if response.status == http.client.OK:
            return answer
        raise self._refusal(answer, response.status)

    def _stream(self, path: str, query: Json | None, takes: float) -> Generator[bytes, None, None]:
        """The body of a GET, as it comes. The server has accepted it when this returns."""

        def stream() -> Generator[bytes, None, None]:
            with self._explaining(), closing(self._place.connect(self._timeout)) as connection:
                connection.sock.settimeout(self._timeout + takes)
                connection.request("GET", self._target(path, query), headers=self._headers)
                response = connection.getresponse()
                if response.status != http.client.OK:
                    raise self._refusal(json.loads(response.read()), response.status)
                yield b""
                while data := response.read1():  # readline() would hide a broken stream.
                    yield data

        pieces = stream()
        next(pieces)
        return pieces

    def _target(self, path: str, query: Json | None) -> str:
        ending = "?" + urlencode(query, doseq=True, errors="surrogatepass") if query else ""
        return self._place.prefix + path + ending

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Turn a failure to talk to the server into an AdminError."""
        try:
            yield
        except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
            raise NoServer(f"No server is running {self._place}.") from None
        except TimeoutError:
            raise AdminError(f"The server {self._place} did not answer in time.") from None
        except (ConnectionError, http.client.IncompleteRead):
            raise HungUp(f"The server {self._place} closed without answering.") from None
        except OSError as error:
            cause = error.strerror or error
            raise AdminError(f"Cannot reach the server {self._place}: {cause}.") from None
        except (http.client.HTTPException, ValueError):
            raise self._stranger() from None

    def _refusal(self, answer: object, status: int) -> AdminError:
        if isinstance(answer, dict) and answer.keys() >= {"error", "partial", "missing"}:
            message = str(answer["error"])
            return Partial(message, status, answer["partial"], answer["missing"])
        if isinstance(answer, dict) and "error" in answer:
            return Refused(str(answer["error"]), status)
        return self._stranger()

    def _stranger(self) -> AdminError:
        return AdminError(f"What answers {self._place} is not an admin API. Is it the admin port?")


class _Folder:
    prefix = ""

    def __init__(self, path: Path) -> None:
        self._path = path

    def connect(self, timeout: float) -> http.client.HTTPConnection:
        with socket.socket(socket.AF_UNIX) as opening, socket_address(self._path) as address:
            opening.settimeout(timeout)
            opening.connect(address)
            connection = http.client.HTTPConnection("localhost")
            connection.sock = opening.dup()
        return connection

    def __str__(self) -> str:
        return f"in the data folder {self._path}"


class _Url:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._kind = CONNECTIONS[parts.scheme]
            self._host, self._port = parts.hostname or "", parts.port or self._kind.default_port
            if self._host.isdigit() or not is_token(self._host + parts.path) or not self._host:
                raise ValueError
        except (KeyError, ValueError):
            shown = "What was given" if "@" in url or "?" in url else repr(url)
            raise ValueError(f"{shown} is not a URL such as http://127.0.0.1:7451.") from None
        self.prefix = parts.path.rstrip("/")
        # For messages, so without a password or a query, where someone may have put the token.
        self._url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{self.prefix}"

    def connect(self, timeout: float) -> http.client.HTTPConnection:
        connection = self._kind(self._host, self._port, timeout=timeout)
        connection.connect()
        return connection

    def __str__(self) -> str:
        return f"at {self._url}"
