"""The reports that `demo`, `audit`, `calibrate` and `doctor` print when they end."""

import shlex
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ...node.report.activity import Activity
from ...node.run.resources import format_size
from ..options import Steps
from .views import about_block, peers_table, plain

if TYPE_CHECKING:
    from ...node.commands.audit import Audit
    from ...node.commands.demo import DemoResult
    from ...node.commands.doctor import DoctorReport
    from ...node.run.evals import EvalSample
    from ...verify import Evidence

_SAMPLES_SHOWN = 4
_VERDICT_SYMBOLS = {"ok": ("✓", "green"), "warning": ("!", "yellow"), "problem": ("✗", "red")}


def joint_demo_summary(result: "DemoResult", activity: Activity, home: Path | None) -> RenderableType:
    """Build the demo's report: the score and samples before and after, the peers, and the traffic saved."""
    before = result.before
    after = result.after
    lines: list[RenderableType] = [
        "",
        plain(
            f"Held-out score on {len(after.samples)} tasks: {before.reward:.2f} → {after.reward:.2f}", "bold"
        ),
        "",
    ]
    for old, new in zip(before.samples[:_SAMPLES_SHOWN], after.samples, strict=False):
        lines += [plain(old.prompt), _sample_line("before", old), _sample_line("after", new)]
    model_bytes = result.status.model_bytes
    patch_sizes = [step.patch_bytes for step in result.steps if step.step]
    patch_bytes = sum(patch_sizes)
    unpatched_bytes = model_bytes * len(patch_sizes)
    lines += [
        "",
        peers_table(result.status, activity),
        "",
        plain(
            f"Patches: {format_size(patch_bytes)} to each worker instead of {format_size(unpatched_bytes)}, "
            f"which saved {format_size(unpatched_bytes - patch_bytes)}. The median is "
            f"{model_bytes / median(patch_sizes):.0f}× smaller than the model."
        ),
        _export_hint(home),
    ]
    return Group(*lines)


def share_demo_summary(results: "list[DemoResult]", home: Path | None) -> RenderableType:
    """Build the report of `demo --mode share`: each learner's score, and the groups that it trained on."""
    lines: list[RenderableType] = [""]
    for number, result in enumerate(results, 1):
        own = sum(step.metrics.get("groups", 0) for step in result.steps)
        shared = sum(step.metrics.get("shared_groups", 0) for step in result.steps)
        score = f"{result.before.reward:.2f} → {result.after.reward:.2f}"
        model = result.status.model
        lines += [
            plain(f"Learner {number}: held-out score on {len(result.after.samples)} tasks: {score}", "bold"),
            plain(f"  It trained {model} on {own} groups of its own and {shared} verified shared ones."),
        ]
    first_learner = None if home is None else home / "learners" / "1"
    return Group(*lines, "", _export_hint(first_learner))


def _sample_line(title: str, sample: "EvalSample") -> Text:
    symbol = ("✓", "green") if sample.reward else ("✗", "red")
    return Text.assemble((f"  {title:<7}", "dim"), symbol, " ", plain(sample.completion))


def _export_hint(home: Path | None) -> Text:
    if home is None:
        return plain("Nothing was kept. To keep the run and export its model, pass --dir DIR.")
    return plain(f"Get the model with: rollswarm export {shlex.quote(str(home))} OUT")


def audit_summary(audit: "Audit") -> Text:
    """Build an audit's report: what passed, what went unchecked and what was altered."""
    lines = [
        plain(f"Commits with valid links and signatures: {audit.commits}"),
        plain(f"Versions rebuilt to their hash: {Steps.of(audit.versions)}"),
        plain(f"Steps whose rollouts were verified again: {Steps.of(audit.rollouts)}"),
        plain(f"Bans with valid evidence: {audit.bans}"),
    ]
    for reason, steps in audit.unchecked.items():
        lines.append(plain(f"Unchecked, step {Steps.of(steps)}: {reason}", "yellow"))
    for step, description in audit.altered:
        lines.append(plain(f"ALTERED, step {step}: {description}", "bold red"))
    if audit.incomplete:
        lines.append(plain(f"INCOMPLETE: {audit.incomplete}", "bold red"))
    elif not audit.altered:
        lines.append(plain("Nothing that was checked was altered."))
    return Text("\n").join(lines)


def calibration_summary(evidence: "list[Evidence]", numerics: str, device: str) -> str:
    """Format the measured tolerances as a `[verification]` table, to paste into the run file."""
    from ...verify import Evidence, calibrate

    pooled = Evidence.pool(evidence)
    flipped = sum(lead < 0 for lead in pooled.leads)
    margin = max(-pooled.least_lead, 0)
    return "\n".join(
        [
            f"# {len(pooled)} honest tokens on {device}: mean logit error {pooled.logit_error:.2g}.",
            f"# {flipped} of them differ from the verifier's sample, by a margin of at most {margin:.2g}.",
            "[verification]",
            f'numerics = "{numerics}"',
            *(f"{name} = {value}" for name, value in asdict(calibrate(evidence)).items()),
        ]
    )


def doctor_summary(report: "DoctorReport") -> RenderableType:
    """Build the report of `doctor`: what the owner says of the run, and a line for each test."""
    table = Table.grid(padding=(0, 1))
    table.add_column()
    table.add_column()
    table.add_column(overflow="fold")
    for diagnosis in report.findings:
        symbol, colour = _VERDICT_SYMBOLS[diagnosis.verdict]
        table.add_row(plain(symbol, colour), plain(diagnosis.subject, "dim"), plain(diagnosis.text))
    return Group(*about_block(report.name, report.description), table)
