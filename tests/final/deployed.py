"""A deployed study whose messages are handed over in this process, and all that its server could read."""

from collections import defaultdict
from typing import NamedTuple

import fedbench
from fedbench.api import final
from fedbench.channels import masked
from fedbench.runtimes import link, wire
from tests.runtimes.handover import Handover


def deployed(benchmark, folder, method="glore", **options):
    """NVFlare's folders need no framework, and its sites' commands only prepare them."""
    return fedbench.deploy(benchmark, method, folder / "study", runtime="nvflare", **{"with_rows": True} | options)


class Received(NamedTuple):
    call: dict
    silo: str | None
    """None for a sum over all, whose masks have cancelled."""
    reply: object


class Wiretap(Handover):
    def __init__(self, *given):
        super().__init__(*given)
        self.exchanges = defaultdict(dict)

    def send(self, silo, message):
        if (sent := super().send(silo, message)) and (request := wire.decode(message))["kind"] == "calls":
            self.exchanges[request["number"]][silo] = request["calls"], wire.decode(self.replies[-1]).get("replies")
        return sent

    def received(self):
        for answers in self.exchanges.values():
            for position, call in enumerate(next(iter(answers.values()))[0]):
                replies = {silo: link.as_reply(own[position]) for silo, (_, own) in answers.items()}
                if "masking" in call:
                    yield Received(call, None, masked.summed(replies.values()))
                else:
                    yield from (Received(call, *pair) for pair in replies.items())


def conducted(folder, fault=lambda silo, number: None):
    transport = Wiretap(folder / "study" / "sites", fault)
    final.serve_in(folder / "study/job/app/config/study", folder / "state", transport)
    return transport
