"""A real swarm, watched and steered from a real browser."""

import json
import signal
import sys

import pytest
from playwright.sync_api import expect

from kit.dashboards import Site, Tab, chromium, counts
from kit.nodes import hashes, metrics, wait_for
from kit.runs import REWARDS, write_run
from kit.tasks.mixed_run import write_mix
from rollswarm.node.monitor.archive import MAX_SEARCHED_STEPS
from rollswarm.node.records import Batch, CommitKind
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

def graded(completion_ids, prompts, **kwargs):
    # Every fourth task is solved, and the rewards of the others all round to 0.01.
    is_solved = int(prompts[0].rpartition(" ")[2][:-1]) % 4 == 0
    return [1.0 if is_solved else 0.006 + reward / 125 for reward in paced(completion_ids)]
"""
FRAGILE = """
class Climb(Climb):
    def step(self, reply):
        self.turns = getattr(self, "turns", 0) + 1
        if self.turns > 1 and sum(map(ord, reply)) % 4 == 0:
            raise OSError("<b>lost its footing at http://hill.example/?key=1 in /home/me/hill.db")
        return super().step(reply)
"""
FORMAT_SCORES = """async (lists) => {
    const { scoreFormatter } = await import("/static/js/core/format.js");
    return lists.map((scores) => scores.map(scoreFormatter(scores)).join(" "));
}"""
SHORT_HISTORY = (sys.executable, "-m", "kit.programs.short_history")
WIDTH = "document.documentElement.scrollWidth"


def write(folder, model, steps, reward="paced", **tables):
    training = {"steps": steps, "groups_per_step": 4}
    tables = {"training": training, "eval": {"tasks": 4, "every": 2}} | tables
    (named := folder.with_name(f"model{CSI}2J")).symlink_to(model)
    run_file = write_run(folder, named, reward=f"rewards.py:{reward}", rewards=PACED, **tables)
    rows = (json.dumps({"prompt": f"{HOSTILE} task {n}.", "answer": SECRET}) for n in range(40))
    (folder / "tasks.jsonl").write_text("\n".join(rows))
    return run_file


def test_an_operator_watches_and_steers_a_swarm(nodes, tmp_path, model_folder):
    home, homes = tmp_path / "trainer", [tmp_path / name for name in ("ann", "bob", "doomed", "cheat")]
    ann, bob, doomed, cheat = (Folder(home).identity().id for home in homes)
    run_file = write(tmp_path / "run", model_folder, 10_000, "graded", sampling={"group_size": 6})
    trainer = nodes.train(run_file, home, "--dashboard-port", 0)
    site, invite = Site(trainer), trainer.invite(home)
    workers = [
        nodes.join(invite, homes[0], "--name", HOSTILE, "--dashboard", "--dashboard-port", 0),
        nodes.join(invite, homes[1]),
        nodes.join(invite, homes[2], "--name", "Doomed box"),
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
        trainer.until(lambda: sum("eval_reward" in step for step in metrics(home)) > 3, "four evaluations")

        owner.open("overview")
        owner.press("Pause")
        expect(page.locator("[data-health=paused]")).to_be_attached()
        paused_at = site.get("overview")["step"]
        views = [
            site,
            Site(workers[0]),
            Site(nodes.start("dashboard", invite, "--port", 0)),
            Site(nodes.start("dashboard", home, "--port", 0, program=SHORT_HISTORY)),
        ]
        all_count_alike(nodes, home, views, owner)
        strangers_only_look(browser, views[2], site, ann, str(tmp_path))
        assert views[1].get("overview")["viewer"] | {"why_not": None} == {
            "node": ann,
            "is_public": False,
            "can_control": False,
            "why_not": None,
            "ends_with_node": True,
            "is_closing": False,
            "reopen_command": f"rollswarm dashboard {homes[0]}",
        }
        assert site.get("overview")["step"] == paused_at
        groups_are_sorted_and_searched(owner, site, doomed)
        skipped_versions_are_shown_as_such(browser, views[3], site.get("held-out/0")["sittings"])
        an_unban_keeps_the_evidence_and_admit_grants_the_least(owner, site, cheat)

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
        versions = owner.open("trainers").locator(".card:has(.versions)")
        expect(versions).to_contain_text(f"100% of 2 workers hold version {paused_at - 2} or newer")
        owner.open("overview")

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


def groups_are_sorted_and_searched(tab, site, absent_worker):
    steps = range(1, site.get("overview")["step"] + 1)
    every_group = [group for step in steps for group in site.get(f"groups?step={step}")["groups"]]
    page, groups = tab.open("rollouts"), every_group[-4 * MAX_SEARCHED_STEPS :]
    cells = page.locator("td[data-column=reward]")
    for order, sign in [("descending", -1), ("ascending", 1)]:
        tab.press("Reward")
        expect(page.locator(f"[aria-busy=false] th[aria-sort={order}]")).to_be_attached()
        shown = [float(text) for text in cells.all_inner_texts()]
        expected = sorted((group["reward"] for group in groups), key=lambda reward: sign * reward)[:25]
        assert shown == pytest.approx(expected, rel=0.01)
    assert len(set(shown)) == len({f"{reward:.6g}" for reward in expected}) > 3

    solved = [group for group in groups if group["rewards"] == [1] * 6]
    page.get_by_label("Reward from").fill("1")
    tab.press("Search")
    expect(cells).to_have_text(["1.00"] * len(solved[:25]))
    page.get_by_role("link", name="Clear").press("Enter")
    expect(page.get_by_label("Reward from")).to_have_value("")
    page.get_by_label("Peer").fill("doomed BOX")
    tab.press("Search")
    its_groups = [group for group in every_group if group["worker"] == absent_worker]
    expect(page.locator("tr[data-group]")).to_contain_text(["Doomed box"] * len(its_groups[:25]))
    expect(cells).to_have_count(len(its_groups[:25]))
    assert solved and its_groups

    scores = {
        "0.667": [2 / 3],
        "0.9996": [0.9996],
        "−0.004": [-0.004],
        "0.50001 0.50002": [0.50001, 0.50002],
        "0.30 0.30 0.00 \N{EN DASH}": [0.3, 0.1 + 0.2, 0.1 + 0.2 - 0.3, None],
        "1,235 2e-7 3e+20": [1234.6, 2e-7, 3e20],
    }
    assert page.evaluate(FORMAT_SCORES, list(scores.values())) == list(scores)
    tile = tab.open("overview").locator("[data-tile=eval_reward]")
    shown = float(tile.locator(".metric").inner_text())
    assert shown == pytest.approx(float(tile.get_attribute("data-value")), rel=0.005)


def skipped_versions_are_shown_as_such(browser, site, all_answers):
    """On a dashboard that has room for three versions, a change is not credited to the end of a gap."""
    evaluated = [answer["step"] for answer in all_answers]
    assert len({answer["reward"] for answer in all_answers}) > 1
    tab = Tab(browser, site, site.address)
    page = tab.open("overview")
    page.evaluate("location.hash = '#/rollouts?view=held-out'")
    expect(page.locator("main")).to_contain_text(f"These are 3 of {len(evaluated)} evaluated versions")
    _, before, after = (answer["step"] for answer in site.get("held-out/0")["sittings"])
    between = [step for step in evaluated if before < step < after]
    gap = page.locator(".skipped").last
    expect(gap).to_contain_text(f"{len(between)} evaluated version")
    expect(page.locator(f"[data-version='{after}'] .toned")).to_have_count(0)
    gap.get_by_role("link", name="Show them").press("Enter")
    expect(page.locator(f"[data-version='{between[(len(between) - 1) // 2]}']")).to_be_attached()
    expect(page.locator(".version-range")).to_contain_text(f"Only versions {before} to {after}")
    tab.close()


def an_unban_keeps_the_evidence_and_admit_grants_the_least(tab, site, cheat):
    page = tab.open("peers")
    expect(page.locator("table.peers .tag:text-is('you')")).to_have_count(1)
    page.locator(f"tr[data-peer='{cheat}'] a").press("Enter")
    tab.press("Unban")
    evidence = page.locator("aside section:has(> h3:text-is('Evidence for an earlier ban'))")
    expect(evidence).to_contain_text("The owner has since lifted that ban")
    expect(evidence.locator(".transcript").first).to_contain_text("Wrong weights")
    tab.press("Admit")
    tab.press("Admit", within="dialog[open]")
    wait_for(lambda: site.peers()[cheat]["admitted"], "the admission")
    assert site.peers()[cheat]["role"] == "worker"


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
    run_file = write_mix(tmp_path / "run", model_folder, 3)
    with run_file.with_name("game.py").open("a") as game:
        game.write(FRAGILE)
    nodes.train(run_file, home, workers=1).ends()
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
        only_the_owner_sees_why_an_episode_failed(browser, tab, site, home)
        a_worker_that_has_left_has_its_name_and_its_leases(tab, site)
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


def only_the_owner_sees_why_an_episode_failed(browser, tab, site, home):
    rows = site.get("groups")["groups"]
    row = next(row for row in rows if None in row["rewards"] and row["reward"] is not None)
    group = site.get("groups/{step}/{index}".format(**row))
    route = "location.hash = '#/rollouts?group={step}-{index}'".format(**row)
    tab.page.evaluate(route)
    episodes = tab.page.locator(".samples > li")
    failed = episodes.nth(row["rewards"].index(None))
    expect(failed.locator(".episode-error")).to_contain_text("<b>lost its footing at <URL> in hill.db")
    assert failed.locator(".turn-reward").count() == failed.locator("[data-turn]").count() - 1
    scored = next(sample for sample in group["samples"] if sample["reward"] is not None)
    turn_rewards = episodes.nth(scored["index"]).locator(".turn-reward").all_inner_texts()
    assert sum(float(text.removeprefix("Reward ")) for text in turn_rewards) == pytest.approx(
        scored["reward"]
    )
    assert tab.page.evaluate(WIDTH) <= 360

    visitor = Tab(browser, site, site.public)
    page = visitor.open("peers")
    expect(page.locator("tr[data-peer]")).to_have_count(2)
    assert page.locator("main").get_by_text("you", exact=True).count() == 0
    page.evaluate(route)
    expect(page.locator(".episode-error").first).to_contain_text("Only the trainer that played the episode")
    visitor.close()
    assert "footing" not in site.ask("/api/v1/groups/{step}/{index}".format(**row), token=False)[1]
    with Folder(home).current_run() as run:
        batch = Batch.decode(run.shards.read(run.ledger.commit_of(row["step"]).batch))
    assert b"footing" not in batch.encode()


def a_worker_that_has_left_has_its_name_and_its_leases(tab, site):
    [worker] = (peer for peer in site.peers().values() if peer["role"] == "worker")
    page = tab.open("peers")
    page.locator("tr[data-peer]:has-text('local 1') a").press("Enter")
    expect(page.locator("aside .facts").first).to_contain_text(f"Leases accepted{worker['accepted']}")
    assert worker["accepted"] > len(site.get("groups?peer=local+1")["groups"]) == 12
    assert "group" not in page.locator("main").text_content().lower()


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
        assert page.locator("main").get_by_role("button").all_inner_texts() == ["Copy"]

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
