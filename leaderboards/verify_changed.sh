#!/usr/bin/env bash
# Verifies every entry that was added or changed since a commit. This executes their methods.
#   bash leaderboards/verify_changed.sh BASE_COMMIT
set -euo pipefail

status_of() {
  python -I -c 'import json, sys; print(json.load(open(sys.argv[1]))["status"])' "$1/verification.json"
}

fedbench leaderboard --check
git diff -z --name-only "$1" HEAD -- 'leaderboards/*/*/*' | cut -z -d/ -f1-3 | sort -zu |
  while IFS= read -r -d '' entry; do
    if [ -d "$entry" ]; then
      claimed=$(status_of "$entry")
      fedbench verify "$entry" </dev/null
      # The submitter wrote the first record, and verify has now written its own.
      found=$(status_of "$entry")
      if [[ "$claimed" != "$found" && "$claimed" != self-reported && "$found" != rerun ]]; then
        echo "$entry is marked $claimed, and is $found here. Put that in its verification.json, and run make boards."
        exit 1
      fi
    fi
  done
