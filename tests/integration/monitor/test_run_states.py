"""Each way in which a run ends, stalls or loses a trainer, in a browser on each kind of dashboard."""

import re
import shutil
import signal
import time
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from kit.dashboards import Site, Tab, chromium
from kit.nodes import metrics, wait_for
from kit.runs import REWARDS, write_run
from rollswarm.node.monitor.stalls import MIN_STALL_SECONDS
from rollswarm.node.run.folder import Folder

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SECRET = "the-judges-password"
STEERED = f"""{REWARDS}
import pathlib, time

def steered(completion_ids, **kwargs):
    mode = pathlib.Path(__file__).with_name("mode")
    time.sleep(0.1)  # As a real reward would, this leaves some of the CPU to the browser.
    while mode.read_text() == "hang":
        time.sleep(0.1)
    if mode.read_text() == "raise":
        raise ValueError("{SECRET} <b>is wrong</b>")
    return [0.5] * len(completion_ids) if mode.read_text() == "constant" else low(completion_ids)
"""
RECORD_TROUBLES = """() => {
    window.troubles = new Set();
    const selector = "[data-alert], [data-notice], [data-health=stalled], [data-health=unknown]";
    const record = () => document.querySelectorAll(selector).forEach((node) => troubles.add(node.innerText));
    new MutationObserver(record).observe(document.body, { subtree: true, childList: true, attributes: true });
}"""
ANSWER_WITH_OLD_TOKEN = """() => {
    const post = BroadcastChannel.prototype.postMessage;
    BroadcastChannel.prototype.postMessage = function (token) {
        post.call(this, "that-of-an-earlier-start");
        post.call(this, token);
    };
}"""
DELAY_CHARTS_BEYOND_THE_END = """() => {
    const send = fetch;
    const isDue = new Promise((resolve) => {
        const check = () => document.querySelector("[data-notice=closed]") && setTimeout(resolve, 700);
        new MutationObserver(check).observe(document.body, { subtree: true, childList: true });
    });
    window.fetch = async (url, options) => {
        if (url.endsWith("series")) await isDue;
        const response = await send(url, options);
        // The next poll is then due as soon as this one ends.
        if (url.endsWith("overview")) await new Promise((resolve) => setTimeout(resolve, 1100));
        return response;
    };
}"""
HIDE = "Object.defineProperty(document, 'hidden', { value: true })"


class SteeredRun:
    """A run whose reward can be made to fail, with a tab on its trainer, on its folder and on its invite."""

    def __init__(self, nodes, model, browser):
        self.nodes, self.model, self.browser = nodes, model, browser
        self.home = nodes.folder / "my run"
        self.write(10_000)
        self.set_reward("work")
        self.own = None
        self.start()
        self.invite = self.trainer.invite(self.home)
        dashboards = [nodes.start("dashboard", target, "--port", 0) for target in (self.home, self.invite)]
        self.folder, self.remote = (self.open(dashboard) for dashboard in dashboards)

    @property
    def tabs(self):
        return self.own, self.folder, self.remote

    def write(self, steps, evaluate_every=4):
        training = {"steps": steps, "groups_per_step": 2, "learning_rate": 1e-4}
        tables = {"training": training, "eval": {"tasks": 2, "every": evaluate_every}}
        folder = self.nodes.folder / "run"
        self.run_file = write_run(folder, self.model, reward="rewards.py:steered", rewards=STEERED, **tables)

    def set_reward(self, mode):
        (draft := self.run_file.with_name("draft")).write_text(mode)
        draft.rename(draft.with_name("mode"))

    def start(self):
        if self.own:
            self.own.close()
        self.trainer = self.nodes.train(self.run_file, self.home, "--dashboard-port", 0)
        self.own = self.open(self.trainer)

    def open(self, node):
        site = Site(node)
        tab = Tab(self.browser, site, site.address)
        tab.site = site
        tab.open("overview")
        return tab

    def add_worker(self):
        return self.nodes.join(self.invite, self.nodes.folder / "worker")

    def makes_steps(self, count=3):
        wanted = len(metrics(self.home)) + count
        self.trainer.until(lambda: len(metrics(self.home)) >= wanted, "steps")

    def is_connected(self):
        for tab in self.tabs:
            expect(tab.page.locator("[data-tile=workers]")).to_have_attribute("data-value", "1")

    def is_training(self):
        for tab in self.tabs:
            shows(tab, "training", "Training: step")
            expect(tab.page.locator("[data-alert]")).to_have_count(0)


@pytest.fixture
def run(nodes, model_folder):
    with chromium() as browser:
        run = SteeredRun(nodes, model_folder, browser)
        yield run
        for tab in run.tabs:
            tab.close()


def shows(tab, state, headline, alert=None, remedy=None):
    expect(tab.page.locator(f"[data-health={state}] h2")).to_contain_text(headline)
    if alert:
        expect(tab.page.locator(f"[data-alert={alert}] p").first).to_contain_text(remedy)


@contextmanager
def timed(what):
    """Print how long the pages took, for `pytest -s`."""
    started = time.monotonic()
    yield
    print(f"SHOWN after {time.monotonic() - started:.1f} s: {what}")


def test_each_stall_is_shown_with_its_cause_and_a_healthy_run_raises_no_alert(run):
    with timed("a new run without a worker"):
        for tab in run.tabs:
            shows(tab, "troubled", "no worker is active", "no_worker", "rollswarm join INVITE")
            expect(tab.page.locator(".invite")).to_have_text(f"rollswarm join {run.invite}")
    assert run.own.site.get("overview", token=False)["invite"] is None

    worker = run.add_worker()
    run.makes_steps()
    run.is_training()
    the_wait_for_a_worker_spoils_no_estimate(run)
    pauses_evaluations_and_rollbacks_raise_no_alert(run)

    with timed("a constant reward"):
        run.set_reward("constant")
        for tab in run.tabs:
            shows(tab, "troubled", "nothing to learn", "no_signal", "Every rollout scored 0.5")
            expect(tab.page.locator("[data-alert=no_signal]")).not_to_contain_text("max_tokens")
    with timed("a reward that hangs"):
        run.set_reward("hang")
        for tab in run.tabs:
            shows(tab, "stalled", "a reward function has not returned", "no_step", "a call that hangs")
    with timed("a reward that has begun to raise"):
        run.set_reward("raise")
        for tab in run.tabs:
            shows(tab, "stalled", "a reward function is down", "no_step", "no score is lost")
    run.set_reward("work")
    run.is_training()

    with timed("a worker that hangs"):
        worker.signal(signal.SIGSTOP)
        for tab in run.tabs:
            shows(tab, "stalled", "the workers have not delivered", "no_step", "hung workers")
    with timed("that worker is killed"):
        worker.destroy()
        for tab in run.tabs:
            shows(tab, "stalled", "no worker is active", "no_step", "--workers 1")
            assert tab.site.ask("/healthz")[0] == 503


def the_wait_for_a_worker_spoils_no_estimate(run):
    overview = run.own.site.get("overview")
    wait_for(lambda: len(metrics(run.home)) > overview["step"], "that step's line, which may await a score")
    waited, *steps = metrics(run.home)[1 : overview["step"] + 1]
    slowest = max(step["seconds"] for step in steps)
    assert waited["seconds"] > 15 > slowest
    assert overview["tokens_per_second"] >= min(step["tokens"] / step["seconds"] for step in steps)
    assert overview["seconds_left"] < 10_000 * waited["seconds"] / 2


def pauses_evaluations_and_rollbacks_raise_no_alert(run):
    page = run.own.page
    for tab in run.tabs:
        tab.page.evaluate(RECORD_TROUBLES)
    page.get_by_role("button", name="Pause").dblclick(delay=150)
    expect(page.locator(".toast")).to_contain_text("The order to pause is committed.")
    paused_at = time.monotonic()

    page.evaluate(ANSWER_WITH_OLD_TOKEN)
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="Peers").click(modifiers=["ControlOrMeta"])
    expect(opened.value.get_by_role("button", name="Add a peer")).to_be_visible()
    opened.value.close()

    page.route("**/v1/orders", lambda route: route.fulfill(status=409, json={"detail": "No."}), times=1)
    run.own.press("Resume")
    expect(page.locator(".toast")).to_contain_text("No.")
    expect(page.locator(".toast")).to_be_empty()
    wait_for(lambda: time.monotonic() > paused_at + MIN_STALL_SECONDS + 2, "a pause as long as a stall")
    for tab in run.tabs:
        shows(tab, "paused", "The owner has paused the run")

    last = len(metrics(run.home))
    run.folder.press("Resume")

    def is_healthy_for_some_steps():
        assert [tab.site.ask("/healthz")[0] for tab in run.tabs] == [200] * 3
        return len(metrics(run.home)) > last + 4

    wait_for(is_healthy_for_some_steps, "steps after the pause")
    page.get_by_label("Step", exact=True).fill("1")
    run.own.press("Roll back")
    expect(page.locator("dialog")).to_contain_text("steps will be left to train")
    run.own.press("Roll back", within="dialog[open]")
    expect(page.locator(".toast")).to_contain_text("committed")
    run.makes_steps(5)
    run.is_training()
    assert [tab.page.evaluate("[...troubles]") for tab in run.tabs] == [[], [], []]


def test_each_way_for_a_trainer_to_stop_is_told_apart(run):
    run.add_worker()
    run.makes_steps()
    reopen = f"rollswarm dashboard '{run.home}'"

    assert run.own.site.order("pause")[0] == run.own.site.order("resume")[0] == 200
    assert run.own.site.order("pause")[0] == 200
    shows(run.remote, "paused", "paused")
    with timed("a paused trainer is killed"):
        run.trainer.destroy()
        shows(run.own, "unknown", "it was killed")
        expect(run.own.page.locator("[data-notice=disconnected]")).to_contain_text(reopen)
        shows(run.folder, "stopped", "this trainer was killed", "node_stopped", "run out of memory")
        shows(run.remote, "unknown", "the trainer does not answer", "no_step", "rollswarm dashboard DIR")
    assert run.folder.site.order("resume")[0] == 200

    run.start()
    run.is_training()
    with timed("a trainer is stopped"):
        run.trainer.signal(signal.SIGTERM)
        for tab, alert in zip(run.tabs, ("node_stopped", "node_stopped", "no_step"), strict=True):
            shows(tab, "stopped", "was stopped with Ctrl-C or a signal", alert, "goes on from the last")
    run.trainer.ends(128 + signal.SIGTERM)

    run.set_reward("hang")
    run.start()
    run.is_connected()
    with timed("a reward always raises"):
        run.set_reward("raise")
        for tab, alert in zip(run.tabs, ("node_stopped", "node_stopped", "no_step"), strict=True):
            shows(tab, "stopped", "a reward function keeps failing", alert, "rollswarm check RUN.toml")
    assert run.trainer.process.wait() == 75
    for tab in (run.own, run.folder):
        expect(tab.page.locator("[data-alert=node_stopped]")).to_contain_text(f"{SECRET} <b>is wrong</b>")
    status = run.nodes.status(run.home)
    assert SECRET in status["stopped"]
    assert SECRET not in run.folder.site.ask("/api/v1/overview", token=False)[1] + run.remote.page.content()

    last = status["step"] + 3  # metrics.jsonl may be some steps behind, while a score is awaited.
    run.write(last)
    run.set_reward("hang")
    run.start()
    run.is_connected()
    run.own.page.evaluate(HIDE)
    run.own.page.evaluate(DELAY_CHARTS_BEYOND_THE_END)
    run.own.page.evaluate(RECORD_TROUBLES)
    run.set_reward("work")
    wait_for(lambda: len(metrics(run.home)) > last, "the last step")
    with timed("the run finishes"):
        for tab in run.tabs:
            shows(tab, "finished", f"The run has finished, at step {last}.")
    run.trainer.ends()
    expect(run.own.page.locator("[data-notice=closed]")).to_contain_text(reopen)
    final = metrics(run.home)[last]
    for tab in run.tabs:
        wait_for(lambda tab=tab: tab.drawn("eval_reward").get(last), "the last score")
        assert tab.drawn("eval_reward")[last] == pytest.approx(final["eval_reward"])
    assert "Connection lost" not in run.own.page.evaluate("[...troubles].join()")

    a_rollback_beyond_the_last_step_is_no_step_of_fewer(run, last)
    a_deleted_run_gives_way_to_the_next(run)
    a_reward_that_hangs_from_the_start_is_named(run)


def a_rollback_beyond_the_last_step_is_no_step_of_fewer(run, last):
    assert run.folder.site.order("rollback", step=1)[0] == 200
    shows(run.folder, "finished", "rolled back to the weights of step 1.")
    expect(run.folder.page.locator("[data-tile=step]")).to_have_text(f"Step{last + 1}{last} were planned")


def a_deleted_run_gives_way_to_the_next(run):
    with timed("the folder is deleted"):
        shutil.rmtree(run.home)
        expect(run.folder.page.locator("main")).to_contain_text("has been deleted")
    assert run.folder.site.ask("/healthz")[0] == 503
    run.write(2)
    run.set_reward("hang")
    run.start()
    new_id = run.own.site.get("overview")["run_id"]
    expect(run.folder.page.locator("footer")).to_contain_text(new_id[:12])


def a_reward_that_hangs_from_the_start_is_named(run):
    with timed("a reward hangs in the first evaluation"):
        run.remote.close()
        run.remote = run.open(run.nodes.start("dashboard", run.trainer.invite(run.home), "--port", 0))
        for tab in run.tabs:
            shows(tab, "starting", re.compile("an evaluation has waited .* a reward .* rollswarm check"))
    run.set_reward("work")
    shows(run.folder, "starting", "no worker is ready yet")


def test_a_run_that_loses_its_trainers_one_by_one_says_so(run):
    homes = [run.nodes.folder / name for name in ("second", "third")]
    ids = [Folder(home).identity().id for home in homes]
    others = [run.nodes.join(run.invite, home, "--role", "trainer", "--run", run.run_file) for home in homes]
    for peer, trainer in zip(ids, others, strict=True):
        assert run.own.site.order("admit", peer=peer, role="trainer")[0] == 200
        trainer.says("This trainer now votes")
    run.add_worker()
    victims = run.open(run.nodes.start("dashboard", homes[0], "--port", 0))
    run.makes_steps()
    run.is_training()

    with timed("one of three trainers is killed"):
        others[0].destroy()
        for tab in run.tabs:
            headline = re.compile(f"The run goes on .* trainer …{ids[0][-6:]} does not answer")
            shows(tab, "troubled", headline, "missing_trainer", "revoke it")
        shows(victims, "troubled", "this trainer was killed", "node_stopped", "rollswarm dashboard INVITE")
    run.makes_steps()
    step = len(metrics(run.home)) - 1
    wait_for(lambda: int(re.search(r"goes on at step (\d+)", headline_of(victims))[1]) >= step, "its step")

    with timed("a second trainer hangs"):
        others[1].signal(signal.SIGSTOP, group=True)
        for tab in (*run.tabs, victims):
            shows(tab, "stalled", "there is no quorum", "no_quorum", "Start the missing trainers")
    with timed("the last trainer is killed"):
        run.trainer.destroy()
        shows(run.remote, "unknown", "no trainer answers", "no_step", "rollswarm dashboard DIR")
        for tab in (run.folder, victims):
            shows(tab, "stopped", "No other trainer answers.", "node_stopped", "goes on from the last")
    victims.close()


def headline_of(tab):
    return tab.page.locator(".health h2").inner_text()
