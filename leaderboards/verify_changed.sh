#!/usr/bin/env bash
# Verifies every entry that was added or changed since a commit. This executes their methods.
#   bash leaderboards/verify_changed.sh BASE_COMMIT
set -euo pipefail

fedbench leaderboard --check
git diff -z --name-only "$1" HEAD -- 'leaderboards/*/*/*' | cut -z -d/ -f1-3 | sort -zu |
  while IFS= read -r -d '' entry; do
    if [ -d "$entry" ]; then
      fedbench verify "$entry" </dev/null
    fi
  done
