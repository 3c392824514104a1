"""The held-out score: samples of each held-out task, with the same dice for every version."""

from collections.abc import Sequence

from ...swarm.wire import derive
from ..policy.engine import Engine, Progress
from ..records import Job, Rollout, Row, Segment, pack_ids, unpack_ids
from ..run.exams import Exam, Sample
from .course import Course
from .marking import Marked
from .prompts import Prompts


def exam_of(marks: Sequence[Marked]) -> Exam:
    samples = []
    for each in marks:
        prompt = each.replies.task.prompt
        asked = prompt if isinstance(prompt, str) else prompt[-1]["content"]
        samples.append(Sample(prompt=asked, completion=each.replies.texts[0], reward=each.scores.rewards[0]))
    return Exam(samples=tuple(samples))


def sit(
    course: Course,
    prompts: Prompts,
    engine: Engine,
    stop_ids: tuple[int, ...],
    step: int,
    progress: Progress,
    samples: int = 1,
) -> list[Marked]:
    """What the engine's policy, version `step`, says to each held-out task. More samples add to the first."""
    sampling, tasks = course.settings.sampling, course.source.held_out
    jobs = [
        Job(
            nonce=derive("exam", course.settings.training.seed, index),
            temperature=sampling.temperature,
            stop_ids=stop_ids,
            rows=tuple(Row(prompt=ids, sample=each, limit=sampling.max_tokens) for each in range(samples)),
        )
        for index, ids in enumerate(pack_ids(prompts.encode(task)) for task in tasks)
    ]
    rollouts = [
        [
            Rollout(
                segments=(Segment(tokens=each.tokens, behaviour_logprobs=b""),),
                stopped=unpack_ids(each.tokens)[-1] in stop_ids,
            )
            for each in completions
        ]
        for completions in engine.generate(jobs, progress)
    ]
    return course.mark(list(zip(tasks, rollouts, strict=True)), prompts, step)
