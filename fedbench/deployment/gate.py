"""What every message to a deployed site passes: a check of its masks on the way in, and a log on the way out."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from torch import Tensor

from fedbench.deployment.study import Study
from fedbench.errors import FedbenchError
from fedbench.runtimes import link

SENT = "sent.log"
MOST_SHOWN = 500
"""The values of a larger tensor are not written out."""
_MEANINGS = {
    link.SURVEY: "sums that scale the columns",
    link.KEYS: "a public key for the masks",
    link.VALIDATE: "scores of the shared model on held-out patients",
    link.PREVIEW: "scores of this round's model on test patients",
    link.FINISH: "scores on test patients, and how often this site trained",
    link.DESCRIBE: "for each column: patients, known values, their variance, and their mean or each level's share",
    link.EVALUATE: "patients, events, two losses, discrimination, calibration, and groups for a calibration plot",
    link.KEEP: "nothing: this site's own model was saved here",
    link.INFORMATION: "the summed loss, gradient and Hessian, for standard errors",
}


@dataclass(frozen=True)
class SiteGate:
    """Implements `Gate`."""

    study: Study
    folder: Path

    def admit(self, request: Mapping[str, Any]) -> None:
        """A sum over fewer silos than agreed would narrow down whose reply is in it."""
        silos = set(self.study.silos)
        fewest = max(len(silos) - bool(self.study.options.free_riders), 2)
        for masking in (call["masking"] for call in request.get("calls", ()) if "masking" in call):
            keys = masking["public_keys"]
            if masking["silos"] is not None or not (keys is None or (set(keys) <= silos and len(keys) >= fewest)):
                raise FedbenchError("It was asked to mask its reply among other silos than the study's, and refused.")

    def record(self, request: Mapping[str, Any], answer: Mapping[str, Any]) -> None:
        """On disk before the answer leaves."""
        time = datetime.now(UTC).isoformat(timespec="seconds")
        with (self.folder / SENT).open("a", encoding="utf-8") as file:
            file.writelines(f"{time} {line}\n" for line in _lines(request, answer))
            file.flush()
            os.fsync(file.fileno())


def _lines(request: Mapping[str, Any], answer: Mapping[str, Any]) -> Iterator[str]:
    if "error" in answer:
        yield f"an error: {answer['error']!r}"
    elif "facts" in answer:
        yield f"a greeting, with this site's size, rules and hashes: {json.dumps(answer['facts'])}"
    elif "replies" not in answer:
        yield "a farewell"
    for call, reply in zip(request.get("calls", ()), answer.get("replies", ()), strict=False):
        step, parts = call["step"], link.parts_of(link.as_reply(reply))
        meaning = _MEANINGS.get(step, f"the reply to the method's step {step!r}")
        fit = " ".join(f"{key}={value!r:.60}" for key, value in call["federation"].items())
        sent = f"{link.bytes_in(parts):,} bytes, masked" if "masking" in call else "; ".join(map(_shown, parts))
        yield f"exchange {request['number']} ({fit}): {meaning}: {sent}"


def _shown(part: Tensor) -> str:
    shape = " x ".join(map(str, part.shape)) or "1"
    if part.numel() > MOST_SHOWN:
        return f"{shape} numbers"
    return f"{shape} numbers [{' '.join(f'{value:.6g}' for value in part.flatten().tolist())}]"
