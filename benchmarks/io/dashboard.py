"""How long each page of the dashboard takes to load, with a long ledger and many peers.

Each load is in a new browser profile, from a server that has just started and has cached nothing.
The Learners page has the most learners that it shows, each with the most senders. Their statuses are made up.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import heading, parser, row
from kit.dashboards import Site, chromium
from kit.long_ledger import write_long_ledger
from kit.nodes import Nodes

MODES = {"overview": "joint", "peers": "joint", "rollouts": "joint", "trainers": "joint", "learners": "share"}
"""For each page, the kind of run in which it is measured."""
PROGRAMS = {"joint": "rollswarm.cli", "share": "kit.programs.crowded_dashboard"}
PAINTED = """(page) => new Promise((resolve) => {
    const isReady = () => document.body?.dataset.ready === page;
    const check = () => (isReady() ? setTimeout(resolve) : requestAnimationFrame(check));
    requestAnimationFrame(check);
})"""
"""Resolves after the first frame with the whole page. Playwright's own waits poll up to 0.5 s apart."""


def write_ledger(folder, mode, steps, peers):
    """A joint run has two rollbacks. A share run takes no orders."""
    rollbacks = {steps * 40 // 100: steps * 30 // 100, steps * 70 // 100: steps * 65 // 100}
    write_long_ledger(folder, steps, peers, rollbacks if mode == "joint" else None, share=mode == "share")


def load(browser, nodes, folder, page):
    """The seconds until the server listens, and then until the page has painted its data and charts."""
    began = time.monotonic()
    program = (sys.executable, "-m", PROGRAMS[MODES[page]])
    server = nodes.start("dashboard", folder, "--port", 0, program=program)
    site, started = Site(server), time.monotonic() - began
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        tab = context.new_page()
        began = time.monotonic()
        tab.goto(f"{site.public}#/{page}", wait_until="commit")
        tab.evaluate(PAINTED, page)
        loaded = time.monotonic() - began
        assert tab.locator("main > .empty, main > * > .empty:has-text('Could not')").count() == 0
    server.destroy()
    return started, loaded


if __name__ == "__main__":
    arguments = parser(__doc__, gsm8k=False, numerics=False)
    arguments.add_argument("--steps", type=int, default=100_000)
    arguments.add_argument("--peers", type=int, default=1000)
    arguments.add_argument("--pages", nargs="+", choices=list(MODES), default=list(MODES))
    arguments.add_argument("--loads", type=int, default=5, help="how often to load each page")
    arguments.add_argument("--folder", type=Path, help="keep the ledgers here, or use those that are")
    given = arguments.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Nodes(Path(scratch), echo=False) as nodes:
        ledgers = (given.folder or Path(scratch, "ledgers")).resolve()
        for mode in sorted({MODES[page] for page in given.pages}):
            if not (ledgers / mode).exists():
                write_ledger(ledgers / mode, mode, given.steps, given.peers)
            status = nodes.status(ledgers / mode)
            print(f"The {mode} run has {status['step']:,} steps and {len(status['peers']):,} peers")
        heading("Page", "Server's start, s", f"Load, median of {given.loads}, s", "Slowest, s")
        with chromium() as browser:
            for page in given.pages:
                timings = [load(browser, nodes, ledgers / MODES[page], page) for _ in range(given.loads)]
                starts, loads = zip(*timings, strict=True)
                summary = (statistics.median(starts), statistics.median(loads), max(loads))
                row(page, *(f"{seconds:.2f}" for seconds in summary))
