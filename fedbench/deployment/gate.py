"""What every message to a deployed site passes: a check of its masks on the way in, and a log on the way out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from fedbench.deployment import sent_log, step_names
from fedbench.deployment.sent_log import Labels
from fedbench.deployment.study import Study
from fedbench.imaging.benchmark import ImagingBenchmark
from fedbench.runtimes import link
from fedbench.runtimes.node import Hospital
from fedbench.runtimes.refusal import Refusal

SENT = sent_log.SENT


@dataclass(frozen=True)
class SiteGate:
    """Implements `Gate`."""

    study: Study
    folder: Path
    hospital: Hospital | None = None

    def admit(self, request: Mapping[str, Any]) -> None:
        """Refuse a masked sum over other silos than all that train, which would narrow down whose reply is in it."""
        benchmark = self.study.benchmark
        members = set(benchmark.design.clients if isinstance(benchmark, ImagingBenchmark) else self.study.silos)
        for masking in (call["masking"] for call in request.get("calls", ()) if "masking" in call):
            keys = masking["public_keys"]
            if masking["silos"] is not None or (keys is not None and set(keys) != members) or len(members) < 2:
                raise Refusal("It was asked to mask its reply among other silos than the study's, and refused.")

    def record(
        self, request: Mapping[str, Any], answer: Mapping[str, Any], unmasked: Sequence[link.Reply | None] = ()
    ) -> None:
        methods = [method.name for method in self.study.methods]
        sent_log.append(self.folder, request, answer, unmasked, self._labels, methods)

    def _labels(self, call: Mapping[str, Any], parts: Sequence[Tensor]) -> Labels:
        if call["step"] != link.KEYS and (own := getattr(self.hospital, "labels", None)):
            return Labels(*own(call, parts))
        federation, benchmark = call["federation"], self.study.benchmark
        final = call["step"] == link.FINISH and federation.get("fold") is None and not federation.get("tuning")
        strategy = self.study.methods[federation.get("method", 0)].strategy
        return step_names.of_step(call, parts, strategy, benchmark.metrics if final else ())
