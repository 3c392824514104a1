"""A share run's dashboard that hears from the most learners that it shows, each with the most senders."""

from dataclasses import replace
from unittest import mock

from rollswarm.cli.main import main
from rollswarm.node.monitor import view
from rollswarm.node.monitor.learners import build_learners
from rollswarm.node.records import Contribution
from rollswarm.node.report.live import MAX_LEARNERS, MAX_SENDERS, LearnerStatus, LiveReports, PolledLearner
from rollswarm.node.run.protocol import Profile
from rollswarm.swarm.identity import Identity

LEARNERS = [Identity(number.to_bytes(32)).id for number in range(MAX_LEARNERS - 1)]


def status_of(index):
    senders = tuple(
        Contribution(peer=LEARNERS[index - back], accepted=index * back, rejected={"flat": back})
        for back in range(1, MAX_SENDERS + 1)
    )
    return LearnerStatus(
        chain=bytes(32),
        model="m",
        profile=Profile(name=f"learner {index}"),
        accept="verified",
        step=index,
        steps=1000,
        finished=False,
        reward=0.5,
        eval_reward=0.5,
        senders=senders,
    )


HEARD = LiveReports(learners={peer: PolledLearner(status_of(index)) for index, peer in enumerate(LEARNERS)})


def build_crowded(moment, totals):
    return build_learners(replace(moment, live_reports=HEARD), totals)


if __name__ == "__main__":
    mock.patch.object(view, "build_learners", build_crowded).start()
    main()
