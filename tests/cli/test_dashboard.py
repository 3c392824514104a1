"""The server and its guards, on the folder of a node that is not running."""

import asyncio
import http.client
import json
import os
import signal
import socket
import time
from contextlib import closing
from unittest import mock

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.responses import Response
from starlette.testclient import TestClient

from kit.dashboards import Site, counts
from kit.nodes import Nodes, wait_for
from kit.runs import OWNER, TRAINER, amended, commit, manifest
from rollswarm.cli.dashboard import guard as guarding
from rollswarm.cli.dashboard import tabs
from rollswarm.cli.dashboard.app import create_app
from rollswarm.cli.dashboard.guard import BURST, MAX_BODY_BYTES, Access
from rollswarm.cli.dashboard.server import TOKEN_VARIABLE, Dashboard
from rollswarm.node import NodeError
from rollswarm.node.errors import TransientError
from rollswarm.node.lifecycle import supervise
from rollswarm.node.monitor.view import RunView
from rollswarm.node.recipe import Access as RunAccess
from rollswarm.node.records import CommitKind, Contribution
from rollswarm.node.report.activity import Activity
from rollswarm.node.run.folder import Folder
from rollswarm.swarm.identity import Identity
from rollswarm.swarm.rate_limits import RateLimiter

pytestmark = pytest.mark.xdist_group("dashboard")
ANN = Identity(b"a" * 32)


def folder_of(path):
    """Ann has sent ten groups: seven good, two stale and a duplicate."""
    folder = Folder(path)
    with folder.add_run(manifest()) as run:
        folder.update_state(run=run.id.hex(), role="trainer")
        for path, key in [(folder.key, TRAINER), (folder.owner_key, OWNER)]:
            path.write_bytes(key.to_bytes())
        commit(run, metrics={"eval_reward": 0.125})
        for step, (accepted, rejected) in enumerate([(3, {"stale": 2}), (4, {"duplicate": 1})], 1):
            credit = [Contribution(peer=ANN.id, accepted=accepted, rejected=rejected)]
            commit(run, policy_hash=bytes([step]) * 32, contributions=credit, metrics={"reward": step / 4})
    return folder


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("dashboard")) as nodes:
        folder = folder_of(nodes.folder / "home")
        node = nodes.start("dashboard", folder.path, "--port", 0, "--allow-host", "Swarm.example")
        yield nodes, folder, node, Site(node)


@pytest.fixture
def site(served):
    return served[-1]


def test_the_dashboard_prometheus_status_and_the_ledger_count_alike(served, site):
    nodes, folder, *_ = served
    rejected = {"stale": 2, "duplicate": 1}
    with folder.current_run() as run:
        assert run.ledger.credit() == [Contribution(peer=ANN.id, accepted=7, rejected=rejected)]
    expected = {TRAINER.id: (0, {}), ANN.id: (7, rejected)}
    assert counts(nodes.status(folder.path)["peers"]) == counts(site.peers().values()) == expected
    overview, peers = site.get("overview"), site.get("peers")
    assert [overview[key] for key in ("step", "accepted", "rejected")] == [2, 7, rejected]
    assert (overview["reward"], overview["eval_reward"]) == (0.5, 0.125)
    assert rejected.keys() <= peers["reasons"].keys() and site.peers()[ANN.id]["condition"] != "dishonest"
    assert site.get("series")["lines"]["reward"] == {"steps": [1, 2], "values": [0.25, 0.5]}
    scraped = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(site.ask("/metrics", token=False)[1])
        for sample in family.samples
    }
    assert {
        ("rollswarm_step",): 2,
        ("rollswarm_healthy",): 0,
        ("rollswarm_accepted_groups_total",): 7,
        ("rollswarm_rejected_groups_total", "stale"): 2,
        ("rollswarm_last_step", "reward"): 0.5,
    }.items() <= scraped.items()


def test_it_listens_on_loopback_alone_and_dials_nobody(served, site):
    sockets = psutil.Process(served[2].process.pid).net_connections()
    assert {tuple(socket.laddr) for socket in sockets} == {("127.0.0.1", site.port)}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Host": "swarm.example", "Origin": "https://swarm.example"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "localhost.rebound.example"}, 403),
        ({"Host": "rebound.example@localhost"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:9"}, 403),
        ({"Origin": "null"}, 403),
    ],
    ids=str,
)
def test_another_host_or_origin_is_refused_even_with_the_token(site, headers, status):
    assert {site.ask(path, **headers)[0] for path in ("/", "/api/v1/overview", "/metrics")} == {status}
    pointless = {"kind": "unban", "peer": TRAINER.id}
    assert site.ask("/api/v1/orders", pointless, **headers)[0] == {200: 409, 403: 403}[status]


def test_a_dashboard_beyond_loopback_answers_to_any_address_but_no_strange_name():
    access = Access(None, is_exposed=True)
    assert access.allows_host("192.0.2.1") and not access.allows_host("rebound.example")


def test_controls_take_the_token_and_the_owners_key(served, site):
    folder = served[1]
    assert site.order("ban", peer=ANN.id, token=False)[0] == 403
    assert {site.order("ban", peer=ANN.id, token=token)[0] for token in ("wrong", "é")} == {401}
    away = folder.owner_key.rename(folder.path / "elsewhere")
    status, text = site.order("ban", peer=ANN.id)
    assert status == 409 and "--key FILE" in text and not site.get("overview")["viewer"]["can_control"]
    assert site.peers()[ANN.id]["banned"] is None
    away.rename(folder.owner_key)
    for kind, is_banned in [("ban", True), ("unban", False)]:
        assert site.order(kind, peer=ANN.id)[0] == 200
        assert bool(site.peers()[ANN.id]["banned"]) == is_banned


@pytest.mark.parametrize(
    ("order", "status", "cause"),
    [
        ({"kind": "recover"}, 422, "'kind': Input should be"),
        ({"kind": "rollback", "step": "1"}, 422, "'step'"),
        ({"kind": "ban"}, 422, "names peer"),
        ({"kind": "pause", "step": 1}, 422, "nothing else"),
        ({"kind": "ban", "peer": "<b>"}, 409, "peer id"),
        ({"kind": "ban", "peer": "x" * MAX_BODY_BYTES}, 413, "at most 4096 bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_order_is_refused_with_its_cause(site, order, status, cause):
    found, text = site.ask("/api/v1/orders", order)
    assert found == status and cause in json.loads(text)["detail"]


def test_the_schema_names_every_route_and_no_page_needs_another_site(site):
    schema = json.loads(site.ask("/openapi.json")[1])
    assert {"/healthz", "/metrics", "/api/v1/orders", "/api/v1/overview"} <= schema["paths"].keys()
    assert "uPlot.js" in site.ask("/vendor/uPlot.iife.js")[1][:200]
    assert {site.ask(path)[0] for path in ("/docs", "/redoc", "/static/../api.py")} == {404}


@pytest.mark.slow
def test_health_follows_the_folder_and_a_public_dashboard_has_no_token(nodes, tmp_path):
    folder = folder_of(tmp_path / "home")
    site = Site(node := nodes.start("dashboard", folder.path, "--port", 0, "--public"))
    assert site.token is None and site.order("pause", token=False)[0] == 403
    assert site.ask("/api/v1/held-out/0")[0] == 403
    status, text = site.ask("/healthz")
    assert (status, json.loads(text)["state"]) == (503, "stopped")
    with folder.current_run() as run:
        amended(run, training=run.state.recipe.training.model_copy(update={"steps": 2}))
        commit(run, CommitKind.END)
    wait_for(lambda: site.ask("/healthz")[0] == 200, "the end to show")
    assert site.get("overview")["health"]["state"] == "finished"
    node.signal(signal.SIGTERM)
    node.ends(143)


def test_a_private_runs_rollouts_take_the_token_and_a_flood_does_not_lock_the_owner_out(nodes, tmp_path):
    folder = folder_of(tmp_path / "home")
    with folder.current_run() as run:
        amended(run, access=RunAccess(private=True))
    site = Site(nodes.start("dashboard", folder.path, "--port", 0))
    paths = ("groups", "groups/1/0", f"peers/{ANN.id}/refused")
    assert {site.ask(f"/api/v1/{path}", token=False)[0] for path in paths} == {403}
    assert site.ask("/api/v1/groups")[0] == 200
    assert any(site.ask("/api/nothing", token=False)[0] == 429 for _ in range(20 * BURST))
    assert site.ask("/api/v1/overview")[0] == 200


async def test_viewers_and_monitors_have_an_allowance_each_and_pages_need_none(monkeypatch):
    async def status(path):
        sent = []

        async def send(message):
            sent.append(message)

        scope = {"type": "http", "method": "GET", "path": path, "headers": [(b"host", b"localhost")]}
        await guard(scope, None, send)
        return sent[0]["status"]

    monkeypatch.setattr(guarding, "RateLimiter", lambda rate, burst: RateLimiter(1, 2, lambda: 0.0))
    guard = guarding.Guard(Response(), Access(None))
    assert [await status("/api/v1/peers") for _ in range(3)] == [200, 200, 429]
    assert [await status(path) for path in ("/healthz", "/metrics", "/metrics")] == [200, 200, 429]
    assert {await status(path) for path in ("/", "/static/js/main.js", "/vendor/uPlot.iife.js")} == {200}


def test_a_monitor_may_ask_with_head(site):
    for path, status in [("/healthz", 503), ("/", 200)]:
        with closing(http.client.HTTPConnection("127.0.0.1", site.port)) as connection:
            connection.request("HEAD", path)
            assert connection.getresponse().status == status


def test_the_public_is_not_told_where_a_broken_ledger_lies(tmp_path, monkeypatch):
    def fail(*_):
        raise TransientError(f"The ledger {tmp_path} cannot be used.")

    app = create_app(Access("token"))
    with folder_of(tmp_path).current_run() as run, closing(TestClient(app, "http://localhost")) as client:
        app.state.view = RunView(run)
        monkeypatch.setattr(run.ledger, "_select", fail)
        for path in ("groups", "groups?step=1", "groups/1/0", "overview"):
            public = client.get(f"/api/v1/{path}")
            assert public.status_code == 503 and str(tmp_path) not in public.text
            assert str(tmp_path) in client.get(public.url, headers={"Authorization": "Bearer token"}).text


@pytest.mark.parametrize("mode", ["joint", "share"])
def test_the_demo_prints_its_dashboards_address_before_it_needs_its_model(nodes, mode):
    demo = nodes.start("demo", "--mode", mode)
    assert Site(demo).token and "cannot be loaded" in demo.ends(1)


async def test_a_request_that_is_open_when_the_node_stops_gets_503_and_no_traceback(tmp_path, caplog):
    asked = asyncio.Event()

    async def wait_for_peers(*_):
        asked.set()
        await asyncio.Event().wait()

    with folder_of(tmp_path).current_run() as run, Dashboard(port=0) as server:
        server.show(view := RunView(run))
        view.archive.groups = wait_for_peers
        with closing(http.client.HTTPConnection(*server._socket.getsockname(), timeout=120)) as connection:
            connection.request("GET", "/api/v1/groups")
            await supervise(asked.wait(), server.serve())
            response = await asyncio.to_thread(connection.getresponse)
            assert (response.status, json.load(response)) == (503, {"detail": "The node is stopping."})
    assert "Traceback" not in caplog.text


def test_a_taken_port_is_refused_by_name_and_is_worth_another_try():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(TransientError, match=f"port {port}: Address already in use"):
            Dashboard(port=port)


def test_a_chosen_token_is_never_printed_or_inherited_and_may_not_be_short():
    said = []
    with mock.patch.dict(os.environ, {TOKEN_VARIABLE: "a-token-of-ones-own"}), Dashboard(port=0) as server:
        server.announce(Activity(said.append))
        assert TOKEN_VARIABLE not in os.environ
    assert "http://127.0.0.1:" in str(said) and "ones-own" not in str(said)
    with mock.patch.dict(os.environ, {TOKEN_VARIABLE: "short"}), pytest.raises(NodeError, match="least 16"):
        Dashboard(port=0)


async def test_a_closing_dashboard_forgets_a_silent_tab_but_not_one_that_it_could_not_hear(monkeypatch):
    monkeypatch.setattr(tabs, "CLOSING_TIMEOUT", 1000)
    monkeypatch.setattr(tabs, "_SILENCE_SECONDS", 0.2)
    monkeypatch.setattr(tabs, "_TICK_SECONDS", 0.01)

    async def close_after_blocking(open_tabs):
        open_tabs.record_poll("a tab")
        time.sleep(0.3)  # The fault: the node blocks its event loop as it stops.
        closing = asyncio.create_task(open_tabs.wait_until_current())
        await asyncio.sleep(0)
        assert not closing.done()
        await asyncio.wait_for(closing, 60)

    with Dashboard(port=0) as server:
        await supervise(close_after_blocking(server._app.state.tabs), server.serve())
