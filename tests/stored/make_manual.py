"""Keeps the programs of a release's manual, which later releases must still run.

python tests/stored/make_manual.py COMMIT tests/stored/vN/manual.json
"""

import json
import re
import subprocess
import sys
from pathlib import Path


def git(*arguments):
    return subprocess.run(["git", *arguments], capture_output=True, encoding="utf-8", check=True).stdout


def main(commit, out):
    files = git("ls-tree", "-r", "--name-only", commit, "README.md", "docs", "download", "examples").split()
    texts = {name: git("show", f"{commit}:{name}") for name in files if name.endswith((".md", ".py"))}
    manual = {
        language: {
            name: "\n".join(found)
            for name, text in texts.items()
            if (found := re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
        }
        for language in ("sh", "python")
    }
    manual["examples"] = {name: text for name, text in texts.items() if name.startswith("examples/")}
    rows = re.findall(r"^\| (`.*?) \|", texts["docs/api.md"].split("## Modules")[0], re.MULTILINE)
    manual["names"] = re.findall(r"`(\w+)", " ".join(rows))
    Path(out).write_text(json.dumps(manual, indent=1, ensure_ascii=False) + "\n", "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
