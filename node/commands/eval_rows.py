"""The file that `rollswarm eval --output` writes, with a row for each completion."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..report.eval_result import Version, passes
from ..tasks.scores import ScoredGroup


def completion_rows(
    results: Mapping[Version, Sequence[ScoredGroup]], thresholds: Sequence[float] | None
) -> Iterator[dict[str, Any]]:
    """Yield each task's completions, version by version. `thresholds` has each task's passing reward."""
    for index, groups in enumerate(zip(*results.values(), strict=True)):
        threshold = None if thresholds is None else thresholds[index]
        for version, group in zip(results, groups, strict=True):
            replies = group.replies
            task = replies.task
            for sample, reward in enumerate(group.scores.rewards):
                yield {
                    "task": index + 1,
                    "row": task.row,
                    "source": task.source,
                    "version": version.label,
                    "model": version.model,
                    "step": version.step,
                    "sample": sample + 1,
                    "prompt": task.prompt,
                    "answer": task.columns.get("answer"),
                    "completion": replies.transcript(sample),
                    "tokens": len(replies.ids[sample]),
                    "truncated": not replies.stopped[sample],
                    "reward": reward,
                    "rewards": {label: scores[sample] for label, scores in group.scores.parts.items()},
                    "passed": None if threshold is None else passes(reward, threshold),
                }
