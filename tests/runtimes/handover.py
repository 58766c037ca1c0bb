"""The server and the sites, with their messages handed over in this process, so that every fault can be placed."""

import itertools

from fedbench.deployment import coordinator, serving
from fedbench.deployment.simulation import write_sites
from fedbench.deployment.study import DeployedStudy
from fedbench.engine.options import Options
from fedbench.runtimes.transport import Undelivered
from tests.runtimes.support import assert_same, in_process

REPEATS = range(2)


class Killed(BaseException):
    pass


class Handover:
    """A transport that calls the nodes. `fault(silo, number)` says what happens to each message."""

    def __init__(self, sites, fault=lambda silo, number: None):
        self.sites, self.fault = sites, fault
        self.nodes, self.arrivals, self.replies, self.count = {}, [], [], itertools.count()

    def send(self, silo, message):
        fault = self.fault(silo, next(self.count))
        if fault == "absent":
            return False
        if fault == "node restarted" or silo not in self.nodes:
            self.nodes[silo] = serving.open_node(self.sites / silo)
        reply = self.nodes[silo].handle(message)
        if fault == "server killed":
            raise Killed
        self.replies.append(reply)
        lost = {"reply lost": [Undelivered("lost")], "crashed": [Undelivered("out of memory", crashed=True)]}
        self.arrivals += [(silo, one) for one in lost.get(fault, [reply] * (2 if fault == "doubled" else 1))]
        return True

    def receive(self):
        # One at a time, so that a doubled reply can arrive in the next exchange.
        return [self.arrivals.pop(0)] if self.arrivals else []


def lay_out(folder, benchmark, method, **options):
    study = DeployedStudy.plan(benchmark, [method], Options(REPEATS, 7, runtime="flower", **options))
    study.write(folder / "server")
    write_sites(study, folder / "sites")


def carry_out(folder, method, fault=lambda silo, number: None, transport=None):
    serving.serve(folder / "server", transport or Handover(folder / "sites", fault))
    return coordinator.read_scored(folder / "server" / "state", method.name)[0]


def check_against_in_process(folder, benchmark, method, **options):
    lay_out(folder, benchmark, method, **options)
    assert_same(carry_out(folder, method), in_process(benchmark, method, Options(REPEATS, 7)))
