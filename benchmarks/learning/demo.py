"""Time the demo and `--help`, and report what the demo learned and sent.

Run it alone, with the model already downloaded.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from statistics import fmean, median

import psutil

ROLLSWARM = Path(sys.executable).with_name("rollswarm")


def seconds(*command: str | Path) -> float:
    started = time.monotonic()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - started


def watch(*command: str | Path) -> tuple[float, int]:
    """Its seconds, and the most resident bytes of all its processes together, read twice a second."""
    started, peak, process = time.monotonic(), 0, psutil.Popen(command)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            family = (process, *process.children(recursive=True))
            peak = max(peak, sum(process.memory_info().rss for process in family))
        time.sleep(0.5)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.monotonic() - started, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="keep the demo's folder here")
    kept = parser.parse_args().folder
    for title, command in (
        ("rollswarm --help", (ROLLSWARM, "--help")),
        ("pip --help", (sys.executable, "-m", "pip", "--help")),
    ):
        print(f"{title}: {median(seconds(*command) for _ in range(9)):.2f} s")
    with nullcontext(kept) if kept else tempfile.TemporaryDirectory() as folder:
        elapsed, peak = watch(ROLLSWARM, "demo", "--dir", folder)
        disk = 1024 * int(subprocess.check_output(["du", "-sk", folder]).split()[0])
        base, *steps = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        status = json.loads(subprocess.check_output([ROLLSWARM, "status", folder, "--json"]))
    ratios = [status["model_bytes"] / step["patch_bytes"] for step in steps]
    print(f"demo: {elapsed:.0f} s for {len(steps)} steps")
    print(f"peak memory: {peak / 1e9:.1f} GB; disk: {disk / 1e9:.1f} GB")
    print(f"held out: {base['eval_reward']:.2f} → {steps[-1]['eval_reward']:.2f}")
    early, late = (fmean(step["truncated_share"] for step in part) for part in (steps[:2], steps[-2:]))
    print(f"truncated: {early:.0%} in the first two steps, {late:.0%} in the last two")
    of_median = status["model_bytes"] / median(step["patch_bytes"] for step in steps)
    print(f"patches: median {of_median:.0f}× smaller ({min(ratios):.0f}× to {max(ratios):.0f}×)")
    print(f"largest accepted logit error: {max(step['logit_error'] for step in steps):.1e}")


if __name__ == "__main__":
    main()
