"""A swarm in which only a relay has a public address. Every other node is behind a router of its own."""

import re
import signal

from kit.netns import Hosts
from kit.trainer_cluster import TrainerCluster
from rollswarm.node.run.folder import Folder

EVERYWHERE = ("--listen", "0")


def behind_routers(*kinds):
    """A host behind each kind of router, and one more, the last, for the relay."""
    return Hosts(len(kinds) + 1, routers=dict(enumerate(kinds)))


def open_up(nodes, model, hosts, trainers):
    """As an owner would: start the run, heed the warning, start a relay and name it. Returns both."""
    flags = list(EVERYWHERE)
    team = TrainerCluster(
        nodes, model, trainers, lambda number: (hosts.prefix(number), () if number else flags)
    )
    owner = team.start(0)
    owner.says("This invite holds only private addresses")
    public = hosts.prefix(len(hosts.ips) - 1)
    relay = nodes.join(owner.invite(team.homes[0]), nodes.folder / "relay", "--role", "relay", on=public)
    flags += relay.until(lambda: re.search(r"--peer \S+", relay.output), "its address")[0].split()
    owner.signal(signal.SIGTERM)
    owner.ends(143)
    team.start(0).says("they reach it through a relay")
    team.invite = team.trainers[0].invite(team.homes[0])
    return team.fill(), relay


def accepted(home, worker_home):
    """How many of a worker's groups the ledger in `home` has trained on."""
    worker = Folder(worker_home).identity().id
    with Folder(home).current_run() as run:
        return sum(entry.accepted for entry in run.ledger.credit() if entry.peer == worker)
