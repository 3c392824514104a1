"""The dashboard's charts in a real browser: after rollbacks, under the pointer and on paper."""

import sys

import pytest
from playwright.sync_api import expect

from kit.dashboards import Site, Tab, chromium
from kit.long_ledger import write_long_ledger
from kit.nodes import metrics, wait_for
from kit.runs import commit, manifest, roll_back, write_run
from rollswarm.node.run.folder import Folder

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300), pytest.mark.xdist_group("charts")]

HOSTILE = "<img src=x onerror=alert(1)>\x1b[2J"
X_RANGE = "chart => [chart.plot.scales.x.min, chart.plot.scales.x.max]"
Y_LABELS = "chart => chart.plot.axes[1]._values"
IS_INKED = """(chart, [step, value]) => {
    const { plot } = chart;
    const [x, y] = [plot.valToPos(step, "x", true), plot.valToPos(value, "y", true)];
    const [red, , blue, alpha] = plot.ctx.getImageData(x, y, 1, 1).data;
    return alpha > 128 && blue - red > 80;
}"""
"""Whether the canvas has the first line's blue, at full strength, at that step and value."""
KEEP_WHAT_IS_PRINTED = """() => matchMedia("print").addEventListener("change", ({ matches }) => {
    if (!matches) return;
    window.printed = [...document.querySelectorAll("[data-chart]")].map(({ plot, parentElement: box }) => ({
        step: plot.scales.x.max,
        ink: plot.axes[0].stroke(),
        fits: plot.ctx.canvas.offsetWidth === box.clientWidth,
    }));
})"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def chart(page, key):
    return page.locator(f"[data-chart={key}]")


def legend(page, key):
    return page.locator(f"figure:has([data-chart={key}]) figcaption b")


def test_after_a_rollback_the_legend_says_what_the_tiles_say(nodes, browser, tmp_path, model_folder):
    home = tmp_path / "trainer"
    tables = {"training": {"steps": 10_000, "groups_per_step": 2}, "eval": {"tasks": 4, "every": 2}}
    run_file = write_run(tmp_path / "run", model_folder, **tables)
    trainer = nodes.train(run_file, home, "--dashboard-port", 0, workers=1)
    site = Site(trainer)
    trainer.until(lambda: len(metrics(home)) > 7, "steps")
    assert site.order("pause")[0] == 200
    last = site.get("overview")["step"]
    trainer.until(lambda: len(metrics(home)) > last, "the last step's line")
    steps = metrics(home)
    rewards = {step: steps[step]["reward"] for step in range(1, last + 1)}
    tab = Tab(browser, site, site.address)
    page = tab.open("overview")
    held_out_note = page.locator("[data-tile=eval_reward] .note")

    # The second rollback brings back two steps that the first undid.
    for count, target in enumerate([3, 5], 1):
        assert site.order("rollback", step=target)[0] == 200
        wait_for(lambda end=last + count: chart(page, "reward").evaluate(X_RANGE)[1] == end, "the rollback")
        assert tab.drawn() == {step: rewards[step] for step in rewards if step <= target}
        assert tab.drawn("reward undone") == {step: rewards[step] for step in rewards if step > target}
        assert list(tab.drawn("eval_reward")) == list(range(0, target, 2))
        shown = legend(page, "reward").all_inner_texts()
        assert shown == page.locator("[data-tile$=reward] .metric").all_inner_texts()
        expected = [rewards[target], steps[target - 1]["eval_reward"]]
        assert list(map(float, shown)) == pytest.approx(expected, abs=0.005)
        assert list(tab.drawn("entropy", chart="entropy")) == list(range(1, target + 1))
        expect(held_out_note).to_contain_text(f"by step {target - 1}")

    for key in ("loss", "reward_std", "completion_length"):
        assert tab.drawn(key, chart=key)[1] == steps[1][key]
    expect(page.locator("[data-constant=learning_rate]")).to_contain_text("0.001")
    assert chart(page, "kl").count() == chart(page, "learning_rate").count() == 0

    assert site.order("rollback", step=1)[0] == 200
    expect(held_out_note).to_have_text("before training")
    tab.close()


def add_step(run):
    """The reward is 1 until it collapses to 0 at step 60. From the rollback at step 80 on, it is 0.5."""
    step = run.state.step + 1
    reward = 1.0 if step < 60 else 0.0 if step < 80 else 0.5
    others = {f"rewards/{HOSTILE}": reward, "kl": step * 1e-12, "loss": -step * 1e30, "logit_error": 0.0}
    commit(run, metrics={"reward": reward, "learning_rate": step * 1e-8} | others)


def test_charts_keep_each_side_of_a_rollback_apart_and_are_current_on_paper(nodes, browser, tmp_path):
    folder = Folder(tmp_path / "home")
    with folder.add_run(manifest(steps=200)) as run:
        folder.update_state(run=run.id.hex(), role="trainer")
        run.ledger.disable_durability()
        while run.state.step < 120:
            roll_back(run, 59) if run.state.step == 79 else add_step(run)
        site = Site(nodes.start("dashboard", folder.path, "--port", 0))
        tab = Tab(browser, site, site.address)
        tab.page.emulate_media(color_scheme="dark")
        page = tab.open("overview")
        reward = chart(page, "reward")
        kept = dict.fromkeys(range(60), 1) | dict.fromkeys(range(81, 121), 0.5)
        assert tab.drawn("reward average") == kept
        assert tab.drawn("reward undone average") == dict.fromkeys(range(60, 80), 0)
        on_lines, undone, across = [(30, 1), (100, 0.5)], (70, 0), (70, 0.75)
        inked = [reward.evaluate(IS_INKED, point) for point in (*on_lines, undone, across)]
        assert inked == [True, True, False, False]
        assert "1.0e-10" in chart(page, "kl").evaluate(Y_LABELS)
        assert "−1.0e+32" in chart(page, "loss").evaluate(Y_LABELS)

        area = chart(page, "rewards").locator(".u-over")
        area.scroll_into_view_if_needed()
        box = area.bounding_box()

        def point_at(step):
            page.mouse.move(box["x"] + box["width"] * step / 120, box["y"] + 20)

        point_at(70)
        expect(area.locator(".tooltip")).to_contain_text("Step 70, undone<img")
        tab.shows_markup_as_text()
        point_at(30)
        page.mouse.down()
        point_at(90)
        page.mouse.up()
        zoom = chart(page, "rewards").evaluate(X_RANGE)
        assert zoom == pytest.approx([30, 90], abs=1)
        add_step(run)
        wait_for(lambda: 121 in tab.drawn(), "the next step")
        assert chart(page, "rewards").evaluate(X_RANGE) == zoom
        area.dblclick()
        assert chart(page, "rewards").evaluate(X_RANGE) == [0, 121]

        page.evaluate("scrollTo(0, 0)")
        expect(chart(page, "logit_error")).not_to_be_in_viewport()
        add_step(run)
        wait_for(lambda: 122 in tab.drawn(), "the next step")
        page.evaluate(KEEP_WHAT_IS_PRINTED)
        page.pdf()
        dark_ink = {"step": 122, "ink": "rgb(93, 99, 119)", "fits": True}
        assert page.evaluate("printed") == [dark_ink] * 7
        assert reward.evaluate("chart => chart.plot.axes[0].stroke()") != dark_ink["ink"]
        tab.close()


def test_the_largest_flow_matrix_has_few_elements_and_still_names_each_square(nodes, browser, tmp_path):
    write_long_ledger(tmp_path / "home", steps=2, peers=2, share=True)
    program = (sys.executable, "-m", "kit.programs.crowded_dashboard")
    site = Site(nodes.start("dashboard", tmp_path / "home", "--port", 0, program=program))
    panel = site.get("learners")
    ids, flow = [learner["id"] for learner in panel["learners"]], panel["flows"][5000]
    tab = Tab(browser, site, f"{site.public}#/learners")
    matrix = tab.open("learners").locator("svg.flow")
    assert matrix.locator("*").count() < 100
    outlines = matrix.locator("path.cell").evaluate_all("paths => paths.map(path => path.getAttribute('d'))")
    assert "".join(outlines).count("M") == len(panel["flows"])
    area = matrix.locator(".pointer-area")
    cell = area.bounding_box()["width"] / len(ids)
    area.click(
        position={"x": cell * (ids.index(flow["sender"]) + 0.5), "y": cell * (ids.index(flow["taker"]) + 0.5)}
    )
    assert f"took {flow['taken']:,} groups" in area.text_content()
    assert tab.page.url.endswith(flow["taker"])
    tab.close()
