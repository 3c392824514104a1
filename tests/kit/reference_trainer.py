"""One machine with no network: plan, generate, verify, score and learn in a plain loop."""

from contextlib import nullcontext
from unittest.mock import patch

import torch

from kit.runs import TRAINER, commit
from rollswarm.node.config.settings import read_settings
from rollswarm.node.inference.engine import TransformersEngine
from rollswarm.node.optim.updater import Updater
from rollswarm.node.owner import orders
from rollswarm.node.records import (
    IDENTITY_BYTES,
    Answer,
    Batch,
    Group,
    Lease,
    OrderKind,
    SignedAnswer,
)
from rollswarm.node.report.activity import Activity
from rollswarm.node.report.metrics import measure_step
from rollswarm.node.rollouts.credit import PendingCredit
from rollswarm.node.rollouts.curriculum import source_state_after, with_advantage_scale
from rollswarm.node.rollouts.plan import job_for, plan, resample_slot
from rollswarm.node.rollouts.verification import tolerance_of, verify_answer
from rollswarm.node.run.folder import Folder
from rollswarm.node.run.state import Certificate
from rollswarm.node.tasks.episodes import sampler
from rollswarm.node.tasks.evaluation import sample_episodes
from rollswarm.node.tasks.suite import TaskSuite
from rollswarm.node.training.context import TrainingContext, import_context
from rollswarm.swarm import Identity

CPU = torch.device("cpu")
WORKER = Identity(b"w" * 32)


def signed_answer_for(lease, completions, worker=WORKER):
    signed = lease.sign(TRAINER)
    return SignedAnswer(lease=signed, answer=Answer(lease=signed.id, completions=completions).sign(worker))


def in_step(suite):
    """A block in which each job waits for the next turn of all of its group, unless some may wait for it."""
    settings = suite.settings
    has_agent = any(source.has_agent for source in settings.tasks.sources_by_name.values())
    may_wait = has_agent or settings.episodes.max_concurrent
    return nullcontext() if may_wait else patch.object(sampler, "LINGER_SECONDS", 30)


class ReferenceTrainer:
    """Founds a run in `home`, or resumes the one there."""

    def __init__(self, run_file, home, device=CPU, planner=None):
        self.folder = folder = Folder(home)
        suite, self.warnings = TaskSuite.load(read_settings(run_file), run_file.parent), []
        if folder.load_state().run is None:
            folder.create()
            (home / "node.key").write_bytes(TRAINER.to_bytes())
            shards = folder.fresh_shards()
            model, context = import_context(
                suite, run_file.parent, shards, device, Activity(), planner=planner
            )
            recipe = context.suite.recipe(context.initial_verification(Activity()))
            with orders.create_run(folder, model, shards, recipe, context.probe()) as run:
                commit(run)
            del context
        self.run = run = folder.current_run()
        suite = suite.with_default_max_tokens(run.state.recipe.sampling.max_tokens)
        self.context = TrainingContext.prepare(suite, run.manifest.model, run.shards, device, planner=planner)
        self.updater = Updater(run, self.context.backend, lambda: suite.loss_function, self.warnings.append)
        self.versions, self.packer = self.updater.versions, self.updater.packer
        self.updater.move_to(max(run.state.step, 0), {})
        self.resumed_from = self.updater.replay(lambda *_: None)

    @property
    def tolerance(self):
        return tolerance_of(self.run.state.verification)

    def job(self, slot):
        prompt = self.context.prompts.encode(self.context.suite.source.for_slot(slot))
        return job_for(slot, prompt, self.run.state.recipe.sampling, self.run.manifest.model.stop_ids)

    def group(self, slot):
        suite, prompts = self.context.suite, self.context.prompts
        task, turns = suite.source.for_slot(slot), []

        def sample(job):
            [completions] = TransformersEngine(self.versions.checkout(slot.version)).generate([job])
            lease = Lease(run=self.run.id, worker=WORKER.id, serial=0, slot=slot, turn=len(turns), job=job)
            verdict = verify_answer(self.packer, job, completions, self.tolerance)
            answered = verdict.to_group(lease, signed_answer_for(lease, completions))
            turns.extend(answered.turns)
            return answered.replies_as_turn(len(turns) - 1) if job.may_continue else answered.rollouts

        with in_step(suite):
            [rollouts] = sample_episodes(
                suite, prompts, [task], [self.job(slot)], lambda jobs: map(sample, jobs)
            )
        [marked] = suite.score([(task, rollouts)], prompts, slot.step - 1)
        temperature = self.run.state.recipe.sampling.temperature
        group = marked.applied_to(Group(slot=slot, temperature=temperature, turns=turns, rollouts=()))
        group = with_advantage_scale(self.run.state, group)
        return self.updater.with_repeatable_logprobs(group) if group.has_episodes else group

    def groups(self, step):
        slots, groups = plan(self.run.state, step), []
        for slot in slots:
            group = self.group(slot)
            spare = resample_slot(self.run.state, slot) if group.is_flat else None
            groups.append(group.model_copy(update={"replaced": spare is not None}))
            slots += [spare] if spare else []
        return groups

    def batch(self, step):
        return Batch.decode(self.run.shards.read(self.run.ledger.commit_of(step).batch))

    def roll_back(self, step):
        run = self.run
        order = orders.sign_order(
            run, Identity.load(self.folder.owner_key), OrderKind.ROLLBACK, None, None, step
        )
        blob, policy_hash = (
            self.versions.build_rollback_patch(run.state.step, step),
            run.ledger.commit_of(step).policy_hash,
        )
        run.ledger.append(Certificate.of(run.state.build_rollback_commit(order, blob, policy_hash), TRAINER))
        self.updater.move_to(run.state.step, {})

    def train(self, until, doctor=lambda groups: groups, **forged):
        """Returns the policy hash of every step so far. `doctor` and `forged` make a dishonest trainer."""
        while (step := self.run.state.step + 1) <= until:
            groups = doctor(self.groups(step))
            batch = Batch(groups=tuple(groups))
            gradient = self.updater.compute_gradient(step, batch, lambda *_: None)
            update = self.updater.apply_gradient(self.run.state, step.to_bytes(32), batch, gradient)
            tasks = [self.context.suite.source.for_slot(group.slot) for group in groups]
            fields = {
                "round": update.round,
                "policy_hash": update.policy_hash,
                "patch": update.patch,
                "batch": update.batch,
                "source": source_state_after(self.run.state, groups),
                "task_identities": b"".join(task.identity.to_bytes(IDENTITY_BYTES) for task in tasks),
                "contributions": PendingCredit().take(groups),
                "metrics": measure_step(groups, gradient_norm=update.gradient_norm),
            }
            commit(self.run, **fields | forged)
            if not forged:
                self.updater.move_to(step, {})
        return [self.run.ledger.commit_of(step).policy_hash.hex() for step in range(until + 1)]
