"""Peak memory of a real trainer and a real worker on the CPU, beside what `rollswarm estimate` says.

Each model has a real shape and random weights. The run has `exact` numerics and default flags. A peak is the
process's highest resident set, with its libp2p daemon's, from its start to the run's end. Linux only.
"""

import json
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.common import heading, parser, row
from kit.models import tiny_tokenizer
from kit.nodes import Nodes, metrics
from kit.runs import write_run
from kit.shapes import config_of, save_random_model

CASES = {
    "Qwen3-shaped-1.5B": {"lora": {}},
    "Gemma-3-1B": {"lora": {}},
    "Qwen3-0.6B": {},
    "SmolLM2-135M": {},
}
"""Each model's further sections of the run file."""
POLL_SECONDS = 0.25
REWARDS = """
def low(completion_ids, **kwargs):
    return [-sum(ids) / len(ids) / 1e5 for ids in completion_ids]
"""


class PeakWatcher:
    """The kernel's record of the highest resident set, for a node and each of its children."""

    def __init__(self, node):
        self._node = node
        self._peaks = {}

    def is_running(self):
        for process in self._node.survivors():
            with suppress(OSError, ValueError, psutil.Error):
                status = Path(f"/proc/{process.pid}/status").read_text()
                [line] = (line for line in status.splitlines() if line.startswith("VmHWM:"))
                self._peaks[process.pid] = 1024 * int(line.split()[1])
        return self._node.process.poll() is None

    @property
    def total(self):
        return sum(self._peaks.values())


def measure(name, folder, prompt_tokens, completion_tokens):
    """Return what `estimate` prints, and each role's peak."""
    model = save_random_model(folder / "model", config_of(name), tiny_tokenizer())
    run_file = write_run(
        folder,
        model,
        rewards=REWARDS,
        sampling={"group_size": 4, "max_tokens": completion_tokens},
        training={"steps": 2, "groups_per_step": 1, "learning_rate": 1e-5},
        eval={"tasks": 2},
        **CASES[name],
    )
    prompts = (f"{number} ".ljust(prompt_tokens - 6, "x") for number in range(40))  # A token is a byte.
    (folder / "tasks.jsonl").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))
    with Nodes(folder, echo=False) as nodes:
        estimate = json.loads(nodes.run("estimate", run_file, "--json", "--prompt-tokens", prompt_tokens))
        trainer = nodes.train(run_file, home := folder / "trainer")
        watchers = {"trainer": PeakWatcher(trainer)}
        while watchers["trainer"].is_running() and not (home / "invite").exists():
            time.sleep(POLL_SECONDS)
        worker = nodes.join(trainer.invite(home), folder / "worker")
        watchers["worker"] = PeakWatcher(worker)
        while watchers["trainer"].is_running():
            watchers["worker"].is_running()
            time.sleep(POLL_SECONDS)
        trainer.ends()
        worker.ends()
    assert len({step["policy_hash"] for step in metrics(home)}) == 3, "both steps must have trained"
    return estimate, {role: watcher.total for role, watcher in watchers.items()}


def main():
    arguments = parser(__doc__, gsm8k=False, numerics=False)
    arguments.add_argument("models", nargs="*", default=list(CASES), metavar="MODEL", help=", ".join(CASES))
    arguments.add_argument("--prompt-tokens", type=int, default=128)
    arguments.add_argument("--completion-tokens", type=int, default=64)
    options = arguments.parse_args()
    heading("Model", "Trains", "Role", "Peak", "Beyond 2 bytes a weight", "Estimate", "Estimate ÷ peak")
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            estimate, peaks = measure(name, Path(folder), options.prompt_tokens, options.completion_tokens)
        for role in estimate["roles"]:
            if peak := peaks.get(role["role"]):
                sizes = (peak, peak - 2 * estimate["weights"], role["memory_here"])
                trains = "LoRA" if estimate["adapter_weights"] else "all weights"
                row(
                    name,
                    trains,
                    role["role"],
                    *(f"{size / 1e9:.2f} GB" for size in sizes),
                    f"{sizes[2] / peak:.2f}",
                )


if __name__ == "__main__":
    main()
