"""What a hospital agreed to when it first ran `fedbench site`. Its site runs no other study and no other code."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedbench.deployment.study import STUDY, DeployedStudy
from fedbench.runtimes.refusal import Refusal
from fedbench.utils import schema
from fedbench.utils.errors import FedbenchError, listed
from fedbench.utils.files import sha256_of, write_json
from fedbench.utils.progress import log

JOINED, FORMAT_VERSION = "joined.json", 1


@dataclass(frozen=True)
class _Joined:
    files: dict[str, str]
    """The SHA-256 of the study and of each Python file beside it."""


def read_study(folder: Path) -> DeployedStudy:
    """Return the study in a site's folder. Files that have changed since the site joined are not executed."""
    if has_joined(folder):
        files = schema.read(folder / JOINED, _Joined, "the record of a site's joining", FORMAT_VERSION).files
        now = _hashes(folder)
        if changed := [name for name, sha256 in files.items() if now.get(name) != sha256]:
            raise Refusal(
                f"{listed(changed)} in {folder} changed after this site joined, so it has run none of it. Put back "
                f"what it had. To join with the new files instead, read them, and delete {JOINED}.",
                "Its study or method has changed since it joined, so it has run none of it.",
            )
    study = DeployedStudy.read(folder)
    study.require_current(folder)
    if study.private and study.simulated:
        # The folder may come from the server's machine, so its word that this is a simulation is not enough.
        raise Refusal("This is a simulation, whose noise follows from the seed. Take a folder from `fedbench deploy`.")
    return study


def has_joined(folder: Path) -> bool:
    return (folder / JOINED).exists()


def join(folder: Path, study: DeployedStudy, unmasked: bool, filled: Sequence[str]) -> None:
    """Record the hospital's agreement. `unmasked` is its consent to a study without masks.

    `filled` names what this study will put in the folder. An earlier study's files of those names are set aside.
    """
    if study.simulated:
        raise FedbenchError(f"{folder} is a simulation's, which keeps no rules. Take a folder from `fedbench deploy`.")
    if not (study.masked or unmasked):
        raise FedbenchError(
            "This study has no masks, so the server would see this site's own replies, and not only a sum. Nothing "
            "has been sent. If the hospital agrees to that, give --unmasked."
        )
    for path in (folder / name for name in filled if (folder / name).exists()):
        names = (path.with_name(f"earlier-{number}-{path.name}") for number in itertools.count(1))
        kept = path.rename(next(name for name in names if not name.exists()))
        log.info("An earlier study's %s is now %s.", path.name, kept)
    write_json(folder / JOINED, {"format_version": FORMAT_VERSION, "files": _hashes(folder)})


def _hashes(folder: Path) -> dict[str, str]:
    return {path.name: sha256_of(path) for path in sorted([*folder.glob(STUDY), *folder.glob("*.py")])}
