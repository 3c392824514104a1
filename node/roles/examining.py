"""The held-out score that a commit carries."""

from ..report.activity import Activity
from ..run.exams import Exams
from ..run.folder import Run
from ..tasks.evaluation import exam_of, sit
from ..tasks.marking import Remarks
from .founding import Subject


def is_exam_due(run: Run, subject: Subject, step: int) -> bool:
    recipe = run.state.recipe
    is_its_turn = step in (0, recipe.training.steps) or (recipe.eval.every and step % recipe.eval.every == 0)
    return bool(is_its_turn and subject.course.source.held_out)


def examine(run: Run, subject: Subject, step: int, activity: Activity) -> dict[str, float]:
    """Model work, with the policy at version `step`. Returns the scores as a commit's figures."""
    course, policy, stop_ids = subject.course, subject.policy, run.manifest.model.stop_ids
    progress = activity.doing(f"step {step}: evaluating on {len(course.source.held_out)} held-out tasks", "%")
    with policy.timesheet.doing("evaluating"), subject.new_packer().engine() as engine:
        marks = sit(course, subject.prompts, engine, stop_ids, step, progress)
    for failure in Remarks.of(marks).failures:
        activity.warn(f"Evaluating step {step}: {failure}. Those tasks are left out.")
    Exams(run.path).save(step, exam := exam_of(marks))
    scores = {"eval_reward": exam.reward}
    for source in course.settings.tasks.mix:
        own = [each for each in marks if each.replies.task.source == source.name]
        scores[f"sources/{source.name}/eval_reward"] = exam_of(own).reward
    return {name: score for name, score in scores.items() if score is not None}
