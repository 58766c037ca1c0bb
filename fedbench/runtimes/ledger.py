"""What a site has spent of its epsilon. It is on disk before an answer leaves, and no message can take it back."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from fedbench.runtimes import wire
from fedbench.runtimes.refusal import Refusal

LEDGERS = "ledger*.safetensors"
"""A site's folder has one for each study with an epsilon that it took part in."""
_AGAIN = "A new study from `fedbench deploy` would spend epsilon again."


def ledger_of(folder: Path, study: str) -> Path:
    """Return the file of the ledger for the study with this ID."""
    return folder / LEDGERS.replace("*", f"-{study}")


class Ledger:
    """Each account's draws of noise are numbered, and each number is granted once.

    `subject` is a digest of the study and the rows. It may change only while nothing is spent.
    """

    def __init__(self, path: Path, subject: str, rows: int) -> None:
        self._path, self._lock = path, FileLock(path.with_name("ledger.lock"))
        with self._lock:
            self._book: dict[str, Any] = wire.decode(self._path.read_bytes()) if self._path.exists() else {}
            if self._book.get("subject") != subject and not self._book.get("spent"):
                order = secrets.SystemRandom().sample(range(rows), rows)
                self._book = {"subject": subject, "order": torch.tensor(order), "spent": {}, "request": None}
                self._write()
            self._subject = subject
            self.order: list[int] = self._book["order"].tolist()
            """A secret shuffle of the rows, so that the order of a file has no bearing on what is sent."""
            self._read()

    def spend(self, account: str, number: int) -> None:
        """Call it within `once`."""
        if self._book["spent"].get(account, 0) != number:
            raise Refusal(
                f"This site has already answered for {account}, and a second answer would exceed epsilon. "
                f"Restore the server's state folder to carry on. {_AGAIN}"
            )
        self._book["spent"][account] = number + 1

    def once(self, request: str, work: Callable[[], bytes]) -> bytes:
        """One write holds an answer and its cost, so a crash leaves both or neither."""
        with self._lock:
            self._read()
            if self._book["request"] != request:
                try:
                    answer = torch.frombuffer(bytearray(work()), dtype=torch.uint8)
                except Exception:
                    # That a step failed can tell of the noised values that led to it, so they are paid for.
                    self._write()
                    raise
                self._book |= {"request": request, "answer": answer}
                self._write()
            return bytes(self._book["answer"].numpy())

    def _read(self) -> None:
        self._book = wire.decode(self._path.read_bytes())
        if self._book["subject"] != self._subject or self._book["order"].tolist() != self.order:
            raise Refusal(
                f"This site's study or data has changed since its ledger was begun. Put back what it had. {_AGAIN}"
            )

    def _write(self) -> None:
        wire.keep(self._path, wire.encode(self._book))
        if os.name == "posix":
            # A power cut must not undo the renaming either.
            folder = os.open(self._path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
