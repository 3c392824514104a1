"""A dashboard that a node has announced, as a program and as a browser see it."""

import http.client
import json
import re
import shutil
from contextlib import closing, contextmanager

from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=90_000)

_ADDRESS = re.compile(r"http://127\.0\.0\.1:(\d+)/(?:#token=([\w-]+))?\n")
_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

_DRAWN = """([chart, label]) => {
    const plot = document.querySelector(`[data-chart="${chart}"]`)?.plot;
    const values = plot?.data[plot.series.findIndex((series) => series.label === label)] ?? [];
    return values.map((value, row) => [plot.data[0][row], value]).filter(([, value]) => value !== undefined);
}"""


class Site:
    def __init__(self, node):
        found = node.until(lambda: _ADDRESS.search(node.output), "the dashboard's address")
        self.address, self.port, self.token = found[0].strip(), int(found[1]), found[2]
        self.public = f"http://127.0.0.1:{self.port}/"

    def ask(self, path, body=None, *, token=True, **headers):
        """The status and the text. `token` is whether to send ours, or another to send."""
        headers = {"Content-Type": "application/json"} | headers
        if token := self.token if token is True else token:
            headers["Authorization"] = f"Bearer {token}"
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request("GET" if body is None else "POST", path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def get(self, panel, **options):
        status, text = self.ask(f"/api/v1/{panel}", **options)
        assert status == 200, text
        return json.loads(text)

    def order(self, kind, *, token=True, **fields):
        return self.ask("/api/v1/orders", {"kind": kind, **fields}, token=token)

    def peers(self, **options):
        return {peer["id"]: peer for peer in self.get("peers", **options)["peers"]}


def counts(peers):
    return {peer["id"]: (peer["accepted"], peer["rejected"]) for peer in peers}


@contextmanager
def chromium():
    path = shutil.which("chromium")
    assert path, "This needs Chromium. On Debian: apt install chromium"
    with (
        sync_playwright() as tool,
        closing(tool.chromium.launch(executable_path=path, args=_QUIET)) as browser,
    ):
        yield browser


class Tab:
    """A page that may raise no error, open no dialog of the browser's and reach no other site."""

    def __init__(self, browser, site, address):
        self.page, self.faults = browser.new_context().new_page(), []
        self.page.set_default_timeout(90_000)
        self.page.on("pageerror", self.faults.append)
        self.page.on("dialog", self.faults.append)
        self.page.on("console", lambda log: "Security Policy" in log.text and self.faults.append(log.text))
        self.page.on(
            "request", lambda request: request.url.startswith(site.public) or self.faults.append(request.url)
        )
        self.page.goto(address)

    def open(self, name):
        self.page.evaluate("route => { location.hash = route }", f"#/{name.replace('overview', '')}")
        expect(self.page.locator(f"body[data-ready={name}]")).to_be_attached()
        return self.page

    def row(self, peer, condition):
        return self.page.locator(f"tr[data-peer='{peer}'][data-condition={condition}]")

    def drawn(self, trace="reward", chart="reward"):
        """The values that a chart has drawn now, by step.

        `trace` is a metric's name, for its kept steps. "undone", "average" or both may follow it.
        """
        return dict(self.page.evaluate(_DRAWN, [chart, trace]))

    def press(self, name, within="main"):
        button = self.page.locator(within).get_by_role("button", name=name).first
        expect(button).to_be_enabled()  # It is not while the last order awaits its answer.
        button.press("Enter")

    def shows_markup_as_text(self):
        expect(self.page.locator("main")).to_contain_text("<img src=x onerror=alert(1)>")
        assert self.page.locator("img[src=x]").count() == 0 and "\x1b" not in self.page.inner_text("body")

    def close(self):
        self.page.context.close()
        assert self.faults == []
