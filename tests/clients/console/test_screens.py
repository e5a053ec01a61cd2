"""Each screen's main job, in Chromium, against a real server. One browser and console serve most.

Each test starts its own server in the folder that the console watches. Every page is also checked
for script errors, for requests to other hosts, and for a device's markup having run.
"""

import http.client
import re
import shutil
import signal
import sys
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import psutil
import pytest

from bucketwheel.clients.admin import AdminClient
from support.console import ADDRESS, AWKWARD_ID, MARKUP, console, fleet_app
from support.process import running
from support.servers import require_server
from support.waiting import eventually
from support.workers import supervised

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]

PATIENCE_MS = 60_000
PATHS = ["/", "/scheduler", "/devices", "/device?id=m", "/jobs", "/jobs/1", "/failed"]


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=PATIENCE_MS)
    return expect(locator)


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop on this thread, so it must end before another module runs."""
    require_server(shutil.which("chromium"), "chromium is not installed")
    from bucketwheel.loadtest.benchmarks.browser import chromium

    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def shared(browser, tmp_path_factory):
    cwd, folder = tmp_path_factory.mktemp("cwd"), tmp_path_factory.mktemp("fleet") / "data"
    with (
        console("--data-dir", folder, cwd=cwd) as process,
        closing(browser.new_context()) as context,
    ):
        yield SimpleNamespace(console=process, context=context, folder=folder)
        assert process.stop(signal.SIGINT) == 0
    assert "Traceback" not in process.output
    assert list(cwd.iterdir()) == []


@contextmanager
def watching(context, process, *other_hosts):
    faults = []
    with closing(context.new_page()) as page:
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        allowed = (f"{process.origin}/", "data:", *other_hosts)
        page.on("request", lambda each: each.url.startswith(allowed) or faults.append(each.url))
        token = process.address.partition("?")[2]

        def visit(path):
            page.goto(f"{process.origin}{path}{'&' if '?' in path else '?'}{token}")
            page.wait_for_function("window.did_handshake")

        page.visit = visit
        yield page
        assert page.evaluate("window.ran") is None
    assert faults == []


@pytest.fixture
def page(shared):
    with watching(shared.context, shared.console) as page:
        yield page


@pytest.fixture
def start(shared, serve):
    shutil.rmtree(shared.folder, ignore_errors=True)

    def start(**settings):
        server = serve(app := fleet_app(), data_dir=shared.folder, **settings)
        server.app, server.admin = app, AdminClient(shared.folder)
        return server

    return start


def log_in(server, id, *frames):
    peer = server.log_in(quote(id, errors="surrogatepass"))
    assert [peer.ask(frame) for frame in frames] == [b"OK"] * len(frames)
    return peer


@contextmanager
def chatting(peer):
    is_done = threading.Event()

    def chat():
        while not is_done.wait(0.02):
            peer.ask(b"ping")

    (thread := threading.Thread(target=chat)).start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()


def fact(page, name):
    return page.get_by_role("group", name=name, exact=True).locator(".value")


def card(page, name):
    return page.get_by_role("region", name=name, exact=True)


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def choose(page, label, option):
    page.locator(".q-select", has=page.get_by_text(label, exact=True)).click()
    page.get_by_role("option", name=option, exact=True).click()
    expect(page.get_by_role("listbox")).to_have_count(0)


def wait_for_chart(page, title, condition):
    """`condition` is JavaScript about `values`: those of the chart's first line."""
    page.wait_for_function(
        f"""() => {{
            const element = document.querySelector('section[aria-label="{title}"] .chart');
            const values = getElement(element).chart?.getOption().series[0].data.map(x => x[1]);
            return values && {condition};
        }}"""
    )


def test_the_overview_shows_figures_and_faults_and_outlasts_the_server(page, start):
    page.visit("/")
    assert "token" not in page.url
    expect(page.locator(".banner")).to_contain_text("No server is running")
    server = start(forward=["support.console:refuse"])
    expect(page.locator(".banner")).to_be_hidden()
    expect(card(page, "Health")).to_have_text("Healthy: nothing is wrong.")
    expect(page.get_by_text("No device has connected yet")).to_be_visible()

    with chatting(log_in(server, "m", b"t=1")):
        expect(fact(page, "Devices online")).to_have_text("1")
        wait_for_chart(page, "Frames a second", "values.some(x => x > 0)")
        wait_for_chart(page, "Latency", "values.some(x => x > 0)")
    expect(card(page, "Listeners")).to_contain_text(f"127.0.0.1:{server.server.port}/tcp")
    expect(card(page, "Sinks")).to_contain_text("readings")
    expect(card(page, "Forwarding")).to_contain_text("failing")
    log_in(server, "n").send_lines(b"bad")
    expect(card(page, "Health").locator("> *").first).to_contain_text(f"failing: OSError: {MARKUP}")
    card(page, "Health").get_by_role("link", name="1 failed frame").click()
    expect(page.get_by_role("cell", name="cannot read bad")).to_be_visible()

    server.close()
    expect(page.locator(".banner")).to_contain_text("What is shown is from before")
    expect(page.get_by_role("button", name="Retry all")).to_be_disabled()
    start(forward=["support.console:refuse"]).admin.drop_failed()
    expect(page.get_by_text("No frame has failed")).to_be_visible()
    expect(page.locator(".banner")).to_be_hidden()


def test_the_scheduler_follows_the_table_and_switches_the_paradigm(page, start):
    server = start(threads=3)
    with chatting(log_in(server, AWKWARD_ID)):
        page.visit("/scheduler")
        expect(page.get_by_label("Threads", exact=True).first).to_have_value("3")
        lanes = card(page, "Threads").get_by_role("img")
        expect(lanes).to_have_attribute("aria-label", re.compile("under thread-pool"))
        expect(lanes).to_contain_text("</script></title>[x]*")
        for name in "Insertion index", "Fetch index":
            expect(fact(page, name)).not_to_have_text(fact(page, name).inner_text())

        page.get_by_role("textbox", name="Threads").fill("none")
        press(page, "Apply")
        expect(page.get_by_role("alert")).to_contain_text("threads must be")
        choose(page, "Paradigm", "thread-per-request")
        choose(page, "Strategy", "fair")
        page.get_by_role("textbox", name="Threads").fill("5")
        page.keyboard.press("Enter")
        expect(page.get_by_text("Now thread-per-request with fair, on up to 5")).to_be_visible()
        expect(lanes).to_have_attribute("aria-label", re.compile("under thread-per-request"))
    assert server.admin.status()["paradigm"] == "thread-per-request"


def test_a_pool_sizes_itself_until_threads_are_typed(page, start):
    admin = start().admin
    page.visit("/scheduler")
    field = page.get_by_role("textbox", name="Threads")
    expect(field).to_have_attribute("placeholder", "Up to 1,024")
    expect(field).to_have_value("")
    choose(page, "Strategy", "fair")
    press(page, "Apply")
    expect(page.get_by_text("Now thread-pool with fair, on up to 1,024 threads.")).to_be_visible()
    for typed, most in ("64", 64), ("", 1024):
        field.fill(typed)
        press(page, "Apply")
        expect(page.get_by_text(f"on up to {most:,} threads.")).to_be_visible()
        assert admin.status()["most_threads"] == most


def test_devices_are_searched_sorted_paged_and_filtered(page, start):
    server = start()
    page.visit("/devices")
    expect(page.get_by_text("The server knows no devices yet")).to_be_visible()
    peers = [log_in(server, f"meter-{number:02}") for number in range(60)]
    peers[7].ask(b"ping")
    peers[9].finish()
    log_in(server, "lone\udc80")
    server.connect().ask(b"intruder")
    ids = page.locator("td:first-child:visible")

    page.keyboard.type("METER-")  # The search has the focus.
    expect(page.get_by_text("1 to 50 of 60")).to_be_visible()
    press(page, "Next")
    expect(ids).to_have_text([f"meter-{number}" for number in range(50, 60)])
    choose(page, "Sort by", "Most frames")
    expect(ids.first).to_have_text("meter-07")
    choose(page, "Show", "Offline")
    expect(ids).to_have_text(["meter-09"])
    expect(page).to_have_url(re.compile(r"/devices\?search=METER-&show=offline&sort=-frames$"))
    page.reload()
    expect(ids).to_have_text(["meter-09"])

    choose(page, "Show", "Silent")
    expect(page.get_by_text("No device matches")).to_be_visible()
    page.get_by_label("For at least").fill("1ms")
    expect(ids).to_have_count(50)
    page.get_by_label("Search ids").fill("")
    choose(page, "Show", "Refused logins")
    expect(page.get_by_role("row").filter(has_text="127.0.0.1")).to_have_count(1)
    choose(page, "Show", "All")
    page.get_by_role("link", name="lone\\udc80").press("Enter")
    expect(fact(page, "State")).to_have_text("online")


def test_a_device_is_charted_tracked_tapped_commanded_and_downloaded(page, start):
    server = start()
    frames = b"at 52.5 13.4 30", b"at 52.6 13.5 40", b"t=21.5 " + MARKUP.encode(), b"t=22"
    peer = log_in(server, AWKWARD_ID, *frames)
    log_in(server, "other", b"t=99")
    page.visit("/devices")
    page.get_by_role("link", name=AWKWARD_ID).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(AWKWARD_ID)
    expect(fact(page, "State")).to_have_text("online")
    expect(card(page, "Last readings")).to_contain_text(f"t=21.5 {MARKUP}")
    wait_for_chart(page, "Chart", "values.join() == '30,40'")
    choose(page, "Field", "t")
    wait_for_chart(page, "Chart", "values.join() == '21.5,22'")
    choose(page, "Field", f":{MARKUP}")
    wait_for_chart(page, "Chart", "values.join() == '7,7'")
    card(page, "Chart").locator(".chart").hover()
    line = card(page, "Track").locator(".leaflet-overlay-pane path").first
    expect(line).to_have_attribute("d", re.compile(r"^M\d+ \d+L\d+ \d+$"))

    page.get_by_role("switch", name="Watch its bytes").click()
    expect(page.locator(":text('Waiting for the device'), .dump:visible")).to_be_visible()
    assert len(taps_of(server)) == 1
    page.get_by_label("Command", exact=True).fill("STATUS")
    page.get_by_label("Answer starts with").fill("ACK")
    page.keyboard.press("Enter")
    assert peer.read_line() == b"STATUS"
    peer.send_lines(b"ACK " + MARKUP.encode())
    expect(card(page, "Send a command")).to_contain_text(f"ACK {MARKUP}")
    expect(page.get_by_role("log")).to_contain_text("53 54 41 54 55 53")

    with page.expect_download() as download:
        page.get_by_role("link", name="Download all as CSV").click()
    assert re.fullmatch(r"readings-[\w-]+\.csv", download.value.suggested_filename)
    saved = Path(download.value.path()).read_bytes()
    assert saved == b"".join(server.admin.readings_csv(AWKWARD_ID))
    assert saved.count(b"\n") == 5
    assert page.evaluate("window.ran") is None

    page.visit("/device?id=nobody")
    expect(page.get_by_role("alert")).to_contain_text("No device 'nobody' is known")
    eventually(lambda: not taps_of(server))


def taps_of(server):
    return server.server._runtime.engine.taps._taps


def test_a_job_is_confirmed_followed_stopped_and_restarted(page, start):
    server = start()
    first, second, _ = (log_in(server, id) for id in ("m-1", f"m-{MARKUP}", "other"))
    page.visit("/jobs")
    expect(page.get_by_text("No job has been submitted")).to_be_visible()
    page.get_by_label("seconds", exact=True).fill("soon")
    page.get_by_label("Devices", exact=True).fill("m-*")
    press(page, "Review and submit")
    expect(page.get_by_role("alert")).to_have_text("seconds must be a whole number, not 'soon'.")
    page.get_by_label("seconds", exact=True).fill("60")
    choose(page, "mode", "fast")
    page.get_by_text("Limits and retries").click()
    page.get_by_label("At once").fill("1")
    press(page, "Review and submit")
    expect(page.get_by_role("dialog")).to_contain_text(f"Run tune on 2 devices?m-1, m-{MARKUP}")
    assert server.admin.jobs() == []
    press(page, "Submit")

    expect(fact(page, "Progress")).to_have_text("1 waiting, 1 running")
    press(page, "Stop")
    expect(fact(page, "State")).to_have_text("stopped")
    [begun] = server.admin.partitions(1, "running")
    first, second = (first, second) if begun["key"] == "m-1" else (second, first)
    assert first.read_line() == b"TUNE 60 fast"
    first.send_lines(MARKUP.encode())
    expect(fact(page, "Progress")).to_have_text("1 waiting, 1 failed")
    press(page, "Resume")
    assert second.read_line() == b"TUNE 60 fast"
    second.send_lines(b"DONE")
    expect(fact(page, "State")).to_have_text("failed")
    expect(card(page, "Partitions")).to_contain_text(f"ValueError: {MARKUP}")
    press(page, "Restart")
    press(page, "Run again")
    assert first.read_line() == b"TUNE 60 fast"
    first.send_lines(b"DONE")
    expect(fact(page, "Progress")).to_have_text("2 succeeded")
    page.get_by_role("link", name="Jobs").click()
    expect(page.get_by_role("row", name="1: tune")).to_contain_text("2 succeeded")


def test_a_job_is_submitted_once_and_only_for_the_count_confirmed(page, start):
    server = start()
    log_in(server, "m-1")
    page.visit("/jobs")
    page.get_by_label("seconds", exact=True).fill("60")
    page.get_by_label("Devices", exact=True).fill("m-*")
    press(page, "Review and submit")
    expect(page.get_by_role("dialog")).to_contain_text("Run tune on 1 device?")
    # Over a slow link, a double click's second half arrives after the dialog has opened.
    page.locator("button", has_text="Review and submit").dispatch_event("click")
    log_in(server, "m-2")
    press(page, "Submit")
    expect(page.get_by_role("dialog")).to_contain_text("The count has changed. Run tune on 2")
    assert server.admin.jobs() == []
    press(page, "Submit")
    expect(fact(page, "Progress")).to_have_text("2 running")
    assert len(server.admin.jobs()) == 1

    page.visit("/jobs/2")
    expect(page.get_by_role("alert")).to_contain_text("There is no job 2")
    expect(card(page, "Partitions")).to_be_hidden()


def test_failed_frames_are_read_retried_and_dropped(page, start):
    server = start()
    frames = [b"bad one " + MARKUP.encode(), b"bad two", b"bad three", b"bad four"]
    log_in(server, AWKWARD_ID).send_lines(*frames)
    eventually(lambda: len(list(server.admin.failed_frames())) == 4)
    page.visit("/failed")
    rows = page.locator("tbody tr:visible")
    expect(rows.first).to_contain_text(f"ValueError: cannot read bad one {MARKUP}")
    expect(rows.first.get_by_role("link")).to_have_text(AWKWARD_ID)
    press(rows.first, "Retry")
    expect(page.get_by_text("0 frames handled, 1 failed again")).to_be_visible()
    press(rows.filter(has_text="bad two"), "Drop")
    press(page, "Drop for good")
    expect(rows).to_have_count(3)
    server.app.is_mended = True
    press(rows.filter(has_text="bad three"), "Retry")
    expect(rows).to_have_count(2)
    press(page, "Retry all")
    expect(page.get_by_text("No frame has failed")).to_be_visible()
    stored = [each["payload"].encode() for each in server.admin.readings(AWKWARD_ID)]
    assert stored == [frames[2], frames[0], frames[3]]


def test_every_screen_fits_a_phone_and_follows_a_dark_system(page, start):
    server = start()
    log_in(server, "m", b"at 1 2 3", b"x" * 500)
    log_in(server, "w" * 300).send_lines(b"bad" * 100)
    server.admin.submit_job("tune", {"seconds": 1}, ids=["absent" * 50])
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    for path in PATHS:
        page.visit(path)
        expect(page.locator(".banner")).to_be_hidden()
        expect(page.locator("td:visible, .lanes svg").first).to_be_visible()
        expect(page.locator("body")).to_have_css("background-color", "rgb(18, 22, 28)")
        page.wait_for_function("document.documentElement.scrollWidth <= 360")


def ask(process, path, method="GET", **headers):
    with closing(http.client.HTTPConnection(process.origin[7:], timeout=60)) as connection:
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method, path, headers=named)
        response = connection.getresponse()
        response.text = "" if response.status == 101 else response.read().decode(errors="replace")
        return response


def test_a_page_may_stall_without_being_dropped(shared):
    token = shared.console.address.partition("?")[2]
    opening = ask(shared.console, f"/_nicegui_ws/socket.io/?EIO=4&transport=polling&{token}")
    assert '"pingTimeout":30000' in opening.text


def test_only_the_tokens_bearer_gets_in_and_only_from_here(shared):
    process = shared.console
    with_token, port = process.address.removeprefix(process.origin), process.origin.split(":")[2]
    first = ask(process, with_token)
    cookie, *attributes = first.getheader("Set-Cookie").split("; ")
    assert cookie.startswith(f"bucketwheel-console-{port}=")
    assert {"HttpOnly", "SameSite=Strict"} <= set(attributes)
    policy = first.getheader("Content-Security-Policy")
    assert "default-src 'self'" in policy
    assert "frame-ancestors 'none'" in policy
    assert "http" not in policy
    assert first.getheader("Referrer-Policy") == "strict-origin"

    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec_WebSocket_Version": "13"}
    upgrade["Sec_WebSocket_Key"] = "A" * 22 + "=="
    socket_io = "/_nicegui_ws/socket.io/?EIO=4&transport="
    for path, method, headers, admitted in [
        ("/devices", "GET", {}, 200),
        (re.search(r'"(/_nicegui/[^"]+/nicegui.js)"', first.text)[1], "GET", {}, 200),
        ("/readings.csv", "GET", {}, 400),
        ("/_nicegui/client/1/upload/1", "POST", {}, 404),
        (socket_io + "polling", "GET", {}, 200),
        (socket_io + "websocket", "GET", upgrade, 101),
    ]:
        good = headers | {"Cookie": cookie, "Origin": process.origin}
        assert ask(process, path, method, **good).status == admitted
        for wrong in [
            {"Cookie": "other=1"},
            {"Cookie": cookie[:-1]},
            {"Cookie": cookie + "é"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": "null"},
            {"Host": f"console.example:{port}", "Origin": f"http://console.example:{port}"},
            {"Sec_Fetch_Site": "same-site"},
        ]:
            assert ask(process, path, method, **good | wrong).status == 403, (path, wrong)
    for refused in (
        ask(process, "/"),
        ask(process, "/?token="),
        ask(process, with_token + "%ff"),
        ask(process, with_token, Host="console.example"),
        ask(process, with_token, Origin="http://console.example"),
    ):
        assert (refused.status, refused.getheader("Set-Cookie")) == (403, None)
    listening = psutil.Process(process.process.pid).net_connections()
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}


@contextmanager
def tile_server():
    """Gives its URL, and the Referer of each request."""
    referrers = []

    class Tiles(BaseHTTPRequestHandler):
        def do_GET(self):
            referrers.append(self.headers["Referer"])
            self.send_error(404)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Tiles) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", referrers
        finally:
            server.shutdown()


def test_a_read_token_only_looks_and_tiles_come_from_the_given_host(shared, start, tmp_path):
    server = start(admin_port=0)
    log_in(server, "m", b"at 1 2 3").send_lines(b"bad")
    flags = "--admin", server.server.admin_url, "--token-file", shared.folder / "read.token"
    with (
        tile_server() as (tiles, referrers),
        console(*flags, "--map-tiles", tiles + "{z}/{x}/{y}.png", cwd=tmp_path) as process,
        watching(shared.context, process, tiles) as page,
    ):
        for path, control, needed in [
            ("/scheduler", "Apply", "admin"),
            ("/jobs", "Review and submit", "command"),
            ("/failed", "Drop", "admin"),
            ("/device?id=m", "Send", "command"),
        ]:
            page.visit(path)
            expect(page.get_by_role("button", name=control, exact=True)).to_be_disabled()
            denial = f"This needs {needed}.token, and the console has read.token."
            expect(page.get_by_text(denial)).to_be_visible()
        expect(page.get_by_role("switch", name="Watch its bytes")).to_be_disabled()
        expect(page.locator(".leaflet-tile").first).to_be_attached()
        assert set(eventually(lambda: referrers)) == {f"{process.origin}/"}


def test_workers_are_listed_and_each_has_its_ring(shared, page, start, tmp_path):
    with supervised(tmp_path, "--data-dir", shared.folder):
        names = sorted(each["node"] for each in AdminClient(shared.folder).status()["workers"])
        page.visit("/")
        for name in names:
            expect(card(page, "Workers and nodes")).to_contain_text(name)
        page.visit("/scheduler")
        choose(page, "Worker", names[1])
        expect(card(page, "Bucket table").get_by_role("img")).to_be_visible()
        expect(card(page, "Threads").get_by_role("img")).to_be_visible()


def test_a_cluster_is_seen_whole_from_one_node(shared, page, start, cluster, tmp_path):
    cluster.add(fleet_app(), "here", data_dir=shared.folder)
    there = cluster.add(fleet_app(), "there", data_dir=tmp_path)
    eventually(lambda: len(there.node.members) == 2)
    log_in(there, "m", b"t=5")
    page.visit("/")
    expect(card(page, "Workers and nodes")).to_contain_text("there")
    expect(page.get_by_text("The figures on this screen are those of here")).to_be_visible()
    page.visit("/device?id=m")
    expect(fact(page, "Node")).to_have_text("there")
    expect(card(page, "Last readings")).to_contain_text("t=5")


def test_the_demo_fills_each_screen_and_ends_at_ctrl_c(shared, tmp_path):
    script = Path(__file__).parents[3] / "examples" / "console_demo.py"
    with running(script, command=[sys.executable], cwd=tmp_path) as demo:
        try:
            demo.expect("Ctrl-C stops it all")
            demo.address, demo.origin = demo.expect(ADDRESS).groups()
            children = psutil.Process(demo.process.pid).children(recursive=True)
            with watching(shared.context, demo) as page:
                page.visit("/")
                expect(fact(page, "Devices online")).to_have_text("60")
                expect(card(page, "Health")).to_contain_text("2 failed frames")
                page.visit("/jobs/1")
                expect(fact(page, "Progress")).to_have_text("10 succeeded")
        finally:
            status = demo.stop(signal.SIGINT)
    assert status == 0
    assert psutil.wait_procs(children, 15)[1] == []
    assert list(tmp_path.iterdir()) == []
