"""A real swarm, watched and steered from a real browser."""

import json
import signal

import pytest
from playwright.sync_api import expect

from kit.dashboards import Site, Tab, chromium, counts
from kit.nodes import hashes, metrics, wait_for
from kit.runs import REWARDS, write_run
from kit.tasks.mixed_run import write_mix
from rollswarm.node.records import CommitKind
from rollswarm.node.run.folder import Folder

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

NOTICE_MS = 10_000
HOSTILE = "<img src=x onerror=alert(1)>\x1b[2J"
CSI = "\x9b"
"""The terminal escape that a run file lets into a model's name."""
FAILED_PROOFS = ("wrong_weights", "wrong_dice", "malformed", "inconclusive")
SECRET = "the-answer-column"
PACED = f"""{REWARDS}
import time

def paced(completion_ids, **kwargs):
    time.sleep(0.2)  # As a real reward would, this leaves some of the CPU to the browser.
    return low(completion_ids)
"""
WIDTH = "document.documentElement.scrollWidth"


def write(folder, model, steps, **tables):
    training = {"steps": steps, "groups_per_step": 4}
    tables = {"training": training, "eval": {"tasks": 4, "every": 2}} | tables
    (named := folder.with_name(f"model{CSI}2J")).symlink_to(model)
    run_file = write_run(folder, named, reward="rewards.py:paced", rewards=PACED, **tables)
    rows = (json.dumps({"prompt": f"{HOSTILE} task {n}.", "answer": SECRET}) for n in range(40))
    (folder / "tasks.jsonl").write_text("\n".join(rows))
    return run_file


def test_an_operator_watches_and_steers_a_swarm(nodes, tmp_path, model_folder):
    home, homes = tmp_path / "trainer", [tmp_path / name for name in ("ann", "bob", "doomed", "cheat")]
    ann, bob, doomed, cheat = (Folder(home).identity().id for home in homes)
    trainer = nodes.train(write(tmp_path / "run", model_folder, 10_000), home, "--dashboard-port", 0)
    site, invite = Site(trainer), trainer.invite(home)
    workers = [
        nodes.join(invite, homes[0], "--name", HOSTILE, "--dashboard", "--dashboard-port", 0),
        *(nodes.join(invite, home) for home in homes[1:3]),
    ]
    trainer.until(lambda: len(metrics(home)) > 3, "steps")
    with chromium() as browser:
        owner = Tab(browser, site, site.address)
        page = owner.open("overview")
        drawn = len(owner.drawn())
        wait_for(lambda: len(owner.drawn()) >= drawn + 2, "the chart to advance")
        assert site.token not in page.url
        assert page.locator(".sources, [data-chart^=source], [data-chart=endings]").count() == 0
        expect(page.locator("[data-limit] [data-phase=learning]")).to_be_attached()
        expect(page.locator("[data-limit]")).to_contain_text("Another trainer would")
        expect(page.locator("[data-limit]")).to_contain_text("Generating a step")
        assert nodes.status(home)["compute"]["generating_seconds"] > 0

        owner.open("peers")
        for worker in (ann, bob, doomed):
            trainer.until(lambda peer=worker: site.peers().get(peer, {}).get("accepted"), "a worker's work")
        expect(owner.row(doomed, "working")).to_be_attached()
        workers.pop().signal(signal.SIGKILL)
        expect(owner.row(doomed, "unreachable")).to_be_attached(timeout=NOTICE_MS)
        cheater = nodes.misbehave("int8", invite, homes[3])
        cheater.says("The model is loaded.")
        expect(owner.row(cheat, "dishonest")).to_be_attached(timeout=NOTICE_MS)
        owner.shows_markup_as_text()
        cheater.says("banned")
        assert site.get(f"peers/{cheat}/refused")["transcripts"]
        trainer.until(lambda: site.peers()[cheat]["rejected"], "a step that counts its rejections")

        owner.open("overview")
        owner.press("Pause")
        expect(page.locator("[data-health=paused]")).to_be_attached()
        paused_at = site.get("overview")["step"]
        views = [
            site,
            Site(workers[0]),
            *(Site(nodes.start("dashboard", at, "--port", 0)) for at in (invite, home)),
        ]
        all_count_alike(nodes, home, views, owner)
        strangers_only_look(browser, views[2], site, ann, str(tmp_path))
        assert views[1].get("overview")["viewer"] | {"why_not": None} == {
            "node": ann,
            "is_public": False,
            "can_control": False,
            "why_not": None,
        }
        assert site.get("overview")["step"] == paused_at

        owner.open("overview")
        page.get_by_label("Step", exact=True).fill("1")
        owner.press("Roll back")
        owner.press("Roll back", within="dialog[open]")
        expect(page.locator("[data-tile=step]")).to_have_attribute("data-value", str(paused_at + 1))
        trainer.until(lambda: len(metrics(home)) > paused_at + 1, "the rollback's line")
        older = hashes(home)[1]
        assert hashes(home)[paused_at] != older == hashes(home)[paused_at + 1]
        wait_for(
            lambda: {site.peers()[peer]["claims"]["policy_hash"] for peer in (ann, bob)} == {older},
            "every worker to hold the older weights",
        )

        owner.press("Resume")
        trainer.until(lambda: len(metrics(home)) > paused_at + 3, "steps after the pause")
        assert views[3].order("pause")[0] == 200  # Through the folder, which another process writes.
        owner.close()
    with Folder(home).current_run() as run:
        after = [commit.kind for commit in run.ledger.commits() if commit.step >= paused_at]
    assert after[after.index(CommitKind.ROLLBACK) :][:3] == ["rollback", "order", "train"]
    assert not any(bad in node.output for bad in ("\x1b", CSI, "Traceback") for node in (trainer, *workers))
    assert CSI not in (status := nodes.run("status", home)) and r"model\x9b2J" in status
    assert site.token not in (home / "node.log").read_text()


def all_count_alike(nodes, home, views, tab):
    expected = counts(nodes.status(home)["peers"])
    with Folder(home).current_run() as run:
        credit = {entry.peer: (entry.accepted, entry.rejected) for entry in run.ledger.credit()}
    assert credit.items() <= expected.items() and len(credit) == 4
    for view in views:
        wait_for(lambda view=view: counts(view.peers().values()) == expected, "the same counts")
    page = tab.open("peers")
    for peer, (accepted, rejected) in credit.items():
        expected_cells = {
            "accepted": accepted,
            "rejected": sum(rejected.get(reason, 0) for reason in FAILED_PROOFS),
            "late": rejected.get("stale", 0),
            "duplicate": rejected.get("duplicate", 0),
        }
        for column, count in expected_cells.items():
            cell = page.locator(f"tr[data-peer='{peer}'] [data-column={column}]")
            expect(cell).to_have_attribute("data-value", str(count))


def strangers_only_look(browser, by_invite, owners, worker, folder):
    """The public views hold no secret, and a machine with only the invite has every page."""
    held_out, address = owners.get("held-out/0"), owners.peers()[worker]["address"]
    assert len(held_out["sittings"]) > 1 and "127.0.0.1" in address
    task = held_out["prompt"].partition("task")[2].partition(".")[0]
    for path in ("groups", "groups/1/0"):  # One request waits only so long for peers.
        wait_for(lambda path=path: " task " in by_invite.ask(f"/api/v1/{path}")[1], "groups from the trainer")
    for site in (by_invite, owners):
        panels = ("overview", "series", "peers", "trainers", "groups", "groups/1/0")
        seen = json.dumps([site.get(panel, token=False) for panel in panels]) + site.ask("/metrics")[1]
        assert " task " in seen and not any(
            secret in seen for secret in (SECRET, "127.0.0.1", folder, f"task{task}.")
        )
        assert site.ask("/api/v1/held-out/0", token=False)[0] == site.order("resume", token=False)[0] == 403
    assert by_invite.order("resume")[0] == 409  # Its own token, but no key.

    def with_markup(route):
        """A random model writes no markup by itself."""
        transcript = route.fetch().json()
        sample = transcript["samples"][0]
        sample["text"] = sample["tokens"][0]["text"] = f"<b id=bold>{HOSTILE}"
        route.fulfill(json=transcript)

    tab = Tab(browser, by_invite, by_invite.public)
    tab.page.route("**/api/v1/groups/*/*", with_markup)
    assert tab.open("overview").get_by_role("button", name="Resume").count() == 0
    tab.open("trainers")
    tab.open("rollouts").locator("[data-group] a, a[data-group]").first.press("Enter")
    expect(tab.page.locator("main")).to_contain_text("<b id=bold>")
    tab.shows_markup_as_text()
    assert tab.page.locator("#bold").count() == 0
    tab.close()


def test_a_finished_mixed_runs_folder_has_every_page_with_its_sources_and_episodes(
    nodes, tmp_path, model_folder
):
    home = tmp_path / "trainer"
    nodes.train(write_mix(tmp_path / "run", model_folder, 3), home, workers=1).ends()
    site = Site(nodes.start("dashboard", home, "--port", 0))
    assert counts(site.peers().values()) == counts(nodes.status(home)["peers"])
    assert site.ask("/healthz")[0] == 200 and len(site.get("groups")["groups"]) == 12
    with chromium() as browser:
        tab = Tab(browser, site, site.address)
        tab.page.set_viewport_size({"width": 360, "height": 740})
        expect(tab.open("overview").locator("[data-health=finished]")).to_be_attached()
        assert len(tab.drawn()) == 3
        for name in ("peers", "rollouts", "trainers", "overview"):
            assert tab.open(name).evaluate(WIDTH) <= 360, name
        assert tab.page.locator("header nav a").all_inner_texts() == [
            "Overview",
            "Peers",
            "Rollouts",
            "Trainers",
        ]

        only_failed_proofs_are_shown_as_rejected(tab, site)
        tab.page.route("**/api/v1/groups/1/0", lambda route: route.fulfill(status=429, json={}), times=1)
        tab.page.evaluate("location.hash = '#/rollouts?group=1-0'")
        expect(tab.page.locator(".transcript")).to_be_attached()
        episodes_are_shown_turn_by_turn(tab, site)
        sources_are_listed_and_charted(tab, site, metrics(home))
        tab.close()


def only_failed_proofs_are_shown_as_rejected(tab, site):
    unused = {"wrong_dice": 1, "inconclusive": 2, "stale": 40, "duplicate": 5, "banned": 6}
    overview, peers = site.get("overview"), site.get("peers")
    peer = peers["peers"][-1]
    peer["rejected"] = unused
    page = tab.open("overview")
    page.route("**/v1/overview", lambda route: route.fulfill(json=overview | {"rejected": unused}))
    page.route("**/v1/peers", lambda route: route.fulfill(json=peers))
    tile = page.locator("[data-tile=rejected]")
    expect(tile).to_have_attribute("data-value", "3")
    expect(tile).to_contain_text("40 late, 5 duplicate, 6 discarded")

    row = tab.open("peers").locator(f"tr[data-peer='{peer['id']}']")
    for column, count in [("rejected", "3"), ("late", "40"), ("duplicate", "5")]:
        expect(row.locator(f"[data-column={column}]")).to_have_text(count)
    row.locator("a").press("Enter")
    expect(page.locator(".reasons strong")).to_have_text(
        ["Late", "Banned", "Duplicate", "Inconclusive rejected", "Wrong sampling seed rejected"]
    )
    page.unroute_all(behavior="wait")


def episodes_are_shown_turn_by_turn(tab, site):
    page, rows = tab.open("rollouts"), site.get("groups?source=climb")["groups"]
    page.get_by_label("Source").select_option("climb")
    expect(page.locator("tr[data-group]")).to_have_count(len(rows))
    group = "{step}/{index}".format(**max(rows, key=lambda group: group["turns"]))
    page.locator(f"tr[data-group='{group}'] a").first.press("Enter")
    longest = max(site.get(f"groups/{group}")["samples"], key=lambda sample: len(sample["moves"]))
    episode = page.locator(".samples > li").nth(longest["index"])
    expect(episode.locator("[data-turn]")).to_have_count(turns := len(longest["moves"]))
    expect(episode.locator(".observation")).to_have_count(turns - 1)
    expect(episode.locator("summary")).to_contain_text(longest["outcome"]["ending"].replace("_", " "))
    episode.get_by_role("group", name="Tokens").press("End")
    expect(episode.locator(f"[data-turn='{turns - 1}'] .current")).to_be_attached()
    tab.shows_markup_as_text()
    page.evaluate("location.hash = '#/rollouts?view=held-out'")
    expect(page.locator(".evaluations .observation").first).to_contain_text("to go")
    tab.shows_markup_as_text()


def sources_are_listed_and_charted(tab, site, steps):
    page, overview = tab.open("overview"), site.get("overview")
    held_out = page.locator("[data-source=say] [data-column=eval_reward]").get_attribute("data-value")
    assert float(held_out) == steps[-1]["sources/say/eval_reward"]
    for chart in ("source_share", "source_eval_reward", "source_difficulty", "endings"):
        expect(page.locator(f"[data-chart={chart}]")).to_be_attached()
    assert page.locator("[data-chart=tools]").count() == 0

    climb, say = overview["sources"]
    others = [climb | {"name": f"{number:032}", "weight": 1.5} for number in range(30)]
    page.route(
        "**/v1/overview", lambda route: route.fulfill(json=overview | {"sources": [climb, say, *others]})
    )
    legend = page.locator("figure:has([data-chart=source_share]) .legend bdi")
    expect(legend).to_have_text(["climb"])
    tab.press("Chart say")
    expect(legend).to_have_text(["climb", "say"])
    assert page.evaluate(WIDTH) <= 360


def test_a_share_run_shows_its_learners_their_flows_and_what_is_unverified(nodes, tmp_path, model_folder):
    homes = tmp_path / "founder", tmp_path / "learner"
    first, second = (Folder(home).identity().id for home in homes)
    run_file = write(tmp_path / "run", model_folder, 10_000, share={})
    invite = nodes.train(run_file, homes[0], "--name", HOSTILE).invite(homes[0])
    learning = ("--role", "learner", "--run", run_file, "--accept", "signed", "--dashboard-port", 0)
    site = Site(nodes.join(invite, homes[1], *learning))
    with chromium() as browser:
        tab = Tab(browser, site, site.address)
        page = tab.open("overview")
        expect(page.locator("[data-alert=unverified]")).to_contain_text("checks no proof")
        expect(page.locator("[data-tile=learners]")).to_have_attribute("data-value", "2")
        assert page.locator("header nav a").all_inner_texts() == ["Overview", "Learners", "Rollouts"]
        assert page.locator("main").get_by_role("button").count() == 0

        tab.open("learners")
        expect(page.locator(f"[data-flow='{first} {second}'][data-tone=warn]")).to_be_attached()
        expect(page.locator(f"[data-flow='{second} {first}'][data-tone=accent]")).to_be_attached()
        expect(page.locator("tr[data-learner]:has-text('unverified')")).to_have_attribute(
            "data-learner", second
        )
        tab.shows_markup_as_text()
        page.locator(f"tr[data-learner='{first}'] a").press("Enter")
        page.get_by_role("link", name="Its rollouts here").press("Enter")
        page.locator("tr[data-group]:has-text('shared') a").first.press("Enter")
        expect(page.locator(".transcript")).to_contain_text("Its proof was not checked")
        page.locator(".transcript a.mono").press("Enter")
        expect(page.locator(f"tr[data-learner='{first}'] a[aria-current]")).to_be_attached()

        page.set_viewport_size({"width": 360, "height": 740})
        for name in ("overview", "rollouts", "learners"):
            assert tab.open(name).evaluate(WIDTH) <= 360, name
        many = crowd(site.get("learners"), 60)
        page.route("**/api/v1/learners", lambda route: route.fulfill(json=many))
        expect(page.locator("[data-flow]")).to_have_count(len(many["flows"]))
        assert page.evaluate(WIDTH) <= 360
        tab.close()


def crowd(panel, count):
    """Learners like the panel's last, each of which has taken from the eight before it."""
    ids = [f"{number:052}" for number in range(count)]
    flows = [
        {"taker": taker, "sender": ids[at - back], "taken": at * back, "refused": {"flat": back}}
        for at, taker in enumerate(ids)
        for back in range(1, 9)
    ]
    return panel | {
        "learners": [panel["learners"][-1] | {"id": learner_id} for learner_id in ids],
        "flows": flows,
    }
