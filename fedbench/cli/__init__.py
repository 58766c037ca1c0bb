"""The `fedbench` command. Commands import what they need only when they run, which keeps `--help` quick."""

import argparse
import atexit
import gc
import importlib
import io
import logging
import os
import sys
import textwrap
from collections.abc import Sequence

from fedbench.cli import commands
from fedbench.utils.errors import FedbenchError, raise_if_interrupted
from fedbench.utils.progress import log
from fedbench.version import __version__

USER_ERROR = 2
INTERRUPTED = 130
BROKEN_PIPE = 141
GROUPS = {
    "To begin": "demo list info leaderboard",
    "For researchers with a method": "new-method check run compare submit verify reproduce compare-runtimes",
    "For hospitals and consortia": "advise harmonize new-benchmark train predict deploy serve site",
    "For imaging groups, with new-benchmark, train and predict": "preprocess score-lesions import-maps",
    "For data": "download export write-registries",
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fedbench",
        description="Datasets and benchmarks for cross-silo federated learning in medicine.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"fedbench {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True, help="one of those below; each has a --help")
    lines = []
    for title, names in GROUPS.items():
        lines.append(f"\n{title}:")
        for name in names.split():
            module = importlib.import_module(f"{commands.__name__}.{name.replace('-', '_')}")
            command = subparsers.add_parser(name, description=(text := module.__doc__ or ""))
            module.add_arguments(command)
            command.set_defaults(main=module.main)
            lines.append(
                textwrap.fill(text.splitlines()[0], 100, initial_indent=f"  {name:<18}", subsequent_indent=" " * 20)
            )
    parser.epilog = "\n".join(lines)
    return parser


def _execute(arguments: argparse.Namespace) -> int:
    try:
        status = arguments.main(arguments) or 0
    except Exception as error:
        raise_if_interrupted(error)
        raise
    sys.stdout.flush()
    return status


def _described(error: Exception) -> str:
    """An error of the system in words, with its path and a remedy."""
    from fedbench.utils.files import NO_ROOM, READ_ONLY

    if not isinstance(error, OSError) or not error.errno or not (error.filename or error.errno in NO_ROOM):
        return str(error)
    place = " and ".join(str(path) for path in (error.filename, error.filename2) if path)
    text = f"{place or 'Standard output, or a temporary file'}: {os.strerror(error.errno)}."
    if error.errno in NO_ROOM:
        return f"{text} Make room on that disk, and run the command again."
    if error.errno in READ_ONLY:
        return f"{text} Get access to it, or name another place. FEDBENCH_DATA moves the cache."
    return text


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    notices = logging.StreamHandler(sys.stderr)
    log.addHandler(notices)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        return _execute(arguments)
    except BrokenPipeError:
        # Python would report the closed pipe again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except (FedbenchError, OSError) as error:
        print(f"fedbench: {_described(error)}", file=sys.stderr)
        return USER_ERROR
    except KeyboardInterrupt:
        print("fedbench: interrupted. No partial output was left; run the command again to go on.", file=sys.stderr)
        return INTERRUPTED
    finally:
        log.removeHandler(notices)
        log.propagate = True


def launch() -> int:
    """`main`, as a process of its own."""
    # Importing torch makes a million lasting objects. Collecting less often, and not at exit, saves over a second.
    gc.set_threshold(30_000, 10, 100)
    atexit.register(gc.freeze)
    # Windows gives a pipe or a file the locale's code page, which lacks most scripts. Results must lose no character.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    return main()
