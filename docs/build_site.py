"""Builds the whole site: the boards' pages, with the manual in a folder beside them.

python -m docs.build_site
"""

import sys
from pathlib import Path

from sphinx.cmd.build import build_main

from docs.conf import MANUAL, REPOSITORY
from fedbench.api.leaderboard import read_boards, write_site

ROOT = Path(__file__).parents[1]


def build(out: Path, boards: Path, doctrees: Path) -> int:
    """Return Sphinx's status, which is not 0 after any warning."""
    write_site(read_boards(None, boards), out, manual=MANUAL, repository=REPOSITORY)
    options = ["--quiet", "--fail-on-warning", "--fresh-env", "--conf-dir", ROOT / "docs", "--doctree-dir", doctrees]
    return build_main([str(word) for word in (*options, ROOT, out / MANUAL)])


if __name__ == "__main__":
    sys.exit(build(ROOT / "site", ROOT / "leaderboards", ROOT / "build" / "manual"))
