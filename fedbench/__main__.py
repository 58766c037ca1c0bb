"""`python -m fedbench` is the `fedbench` command."""

import sys

from fedbench.cli import launch

if __name__ == "__main__":
    sys.exit(launch())
