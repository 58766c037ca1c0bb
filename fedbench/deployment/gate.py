"""What every message to a deployed site passes: a check of its masks on the way in, and a log on the way out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from fedbench.deployment import census, sent_log
from fedbench.deployment.sent_log import Labeller, ReplyLabels, ReplyPart
from fedbench.deployment.study import DeployedStudy
from fedbench.runtimes import link
from fedbench.runtimes.refusal import Refusal
from fedbench.runtimes.store import Store

SENT = sent_log.SENT


@dataclass(frozen=True)
class SiteGate:
    """Implements `Gate`."""

    study: DeployedStudy
    folder: Path
    labeller: Labeller

    def admit(self, request: Mapping[str, Any]) -> None:
        """Refuse a masked sum over other silos than all that train, which would narrow down whose reply is in it."""
        for call in (call for call in request.get("calls", ()) if "masking" in call):
            keys, federation = call["masking"]["public_keys"], call["federation"]
            if call["masking"]["silos"] is not None or (keys is not None and not self._are_all(set(keys), federation)):
                raise Refusal("It was asked to mask its reply among other silos than the study's, and refused.")

    def _are_all(self, members: set[str], federation: Mapping[str, Any]) -> bool:
        """Return whether `members` are all the silos that train.

        Only the server knows which silos have no training rows. It is held to what it says first.
        """
        testers = [] if census.is_census(federation) else list(federation.get("testers", ()))
        if members != set(self.study.silos) - set(testers) or len(members) < 2:
            return False
        store = Store(self.study.state_in(self.folder))
        return census.is_census(federation) or store.once("testers", lambda: {"silos": testers})["silos"] == testers

    def record(
        self, request: Mapping[str, Any], answer: Mapping[str, Any], unmasked: Sequence[link.Reply | None] = ()
    ) -> None:
        is_default = self.study.final and self.study.final.incomplete
        methods = ["regression" if is_default else method.name for method in self.study.methods]
        sent_log.append(self.folder, request, answer, unmasked, self._labels, methods)

    def _labels(self, call: Mapping[str, Any], parts: Sequence[Tensor]) -> ReplyLabels:
        if call["step"] == link.KEYS:
            return ReplyLabels("a public key for the masks", [ReplyPart("its bytes")])
        return self.labeller(call, parts)
