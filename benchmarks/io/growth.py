"""2,000 steps of a tiny model: whether the trainer's memory grows, and its disk keeps to what it stated.

Every setting is the default, but for the number of steps and the length of a completion. One worker
generates. Memory is the resident size of the trainer's own process, and then of its children too.
"""

import re
import tempfile
from pathlib import Path
from statistics import median

import psutil

from benchmarks.common import heading, parser, row

# isort: split
from kit.models import save_tiny_model
from kit.nodes import Nodes, disk_used, metrics
from kit.runs import write_run
from rollswarm.node.recipe import Sampling, Training
from rollswarm.node.run.resources import format_size

WINDOW, STRIDE = 50, 10
STATEMENT = re.compile(r"will store up to ([0-9.]+ [kMGT]B)")


def main():
    options = parser(__doc__, gsm8k=False, numerics=False)
    options.add_argument("--steps", type=int, default=2000)
    options.add_argument("--max-tokens", type=int, default=8)
    arguments = options.parse_args()
    steps = arguments.steps
    training = Training(steps=steps).model_dump(exclude_none=True)
    sampling = Sampling(max_tokens=arguments.max_tokens).model_dump()
    alone, family, disk = {}, {}, {}
    with tempfile.TemporaryDirectory() as scratch, Nodes(Path(scratch), echo=False) as nodes:
        model, home = save_tiny_model(nodes.folder / "model"), nodes.folder / "trainer"
        trainer = nodes.train(write_run(nodes.folder, model, training=training, sampling=sampling), home)
        nodes.join(trainer.invite(home), nodes.folder / "worker")
        trainer.until(lambda: metrics(home), "step 0")
        process = psutil.Process(trainer.process.pid)
        with (home / "metrics.jsonl").open() as lines:
            for step in range(steps):
                trainer.until(lines.readline, f"step {step}")
                if step % STRIDE == 0:
                    alone[step] = process.memory_info().rss
                    family[step] = sum(member.memory_info().rss for member in trainer.survivors())
                    disk[step] = disk_used(home)
                if step % 100 == 0:
                    print(f"step {step}: {format_size(alone[step])} of memory", flush=True)
        output = trainer.ends()
        disk[steps] = disk_used(home)

    quarters = [steps * quarter // 4 for quarter in range(1, 5)]
    heading("", *(f"step {step:,}" for step in quarters), "growth")
    for name, series in {"the trainer's process": alone, "with its children": family}.items():
        sizes = [
            median(size for step, size in series.items() if last - WINDOW <= step <= last)
            for last in quarters
        ]
        row(f"memory: {name}", *map(format_size, sizes), f"{sizes[-1] / sizes[0] - 1:+.1%}")
    most = [max(size for step, size in disk.items() if step <= last) for last in quarters]
    row("disk, at most", *map(format_size, most), "")
    print(f"It stated: {', then '.join(STATEMENT.findall(output)) or 'nothing'}")


if __name__ == "__main__":
    main()
