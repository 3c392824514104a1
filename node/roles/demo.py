"""`rollswarm demo`: a trainer, two honest workers and a dishonest one, as processes on this machine."""

from dataclasses import dataclass, replace
from pathlib import Path

from ...swarm.files import write_durably
from ..errors import NodeError
from ..report.activity import Activity
from ..report.status import Status, Step, history
from ..run.exams import Exam, Exams
from ..run.folder import Folder
from ..run.settings import read_settings
from .crew import Hand
from .host import train
from .options import Options

_HEADING = "# Written by `rollswarm demo`. Edit it, and go on with `rollswarm train`.\n"
_RUN_FILE = """
[model]
name = "HuggingFaceTB/SmolLM2-135M-Instruct"

[tasks]
source = "builtin:arithmetic"
system = "Answer briefly."

[[rewards]]
use = "builtin:number"

[sampling]
group_size = 8
max_tokens = 16

[training]
steps = {steps}
groups_per_step = 8
learning_rate = 1e-5
max_lag = 1
"""


@dataclass(frozen=True)
class Outcome:
    status: Status
    steps: list[Step]
    before: Exam
    after: Exam


async def demo(home: Path, steps: int, options: Options, activity: Activity) -> Outcome:
    folder, run_file = Folder(home), home / "run.toml"
    with folder.locked():
        ours = run_file.exists() and _is_untouched(run_file.read_text(errors="replace"))
        if not ours and (run_file.exists() or folder.recall().run):
            raise NodeError(
                f"{home} holds a run or a run.toml that is not the demo's own. Name another --dir."
            )
        write_durably(run_file, (_HEADING + _RUN_FILE.format(steps=steps)).encode())
    hands = (Hand.HONEST, Hand.HONEST, Hand.WRONG_WEIGHTS)
    options = replace(options, engine="transformers")  # vLLM would take longer to start than the demo.
    await train(read_settings(run_file), home, home, options, activity, hands, await_hands=True)
    with folder.current_run() as run:
        past, exams = history(run), Exams(run.path)
        examined = [step.step for step in past if "eval_reward" in step.metrics]
        return Outcome(Status.of(run), past, exams.load(examined[0]), exams.load(examined[-1]))


def _is_untouched(text: str) -> bool:
    start, end = (_HEADING + _RUN_FILE).split("{steps}")
    return text.removeprefix(start).removesuffix(end).isdecimal()
