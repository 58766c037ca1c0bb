"""List the benchmarks and the methods."""

import argparse

from fedbench import benchmarks, strategies
from fedbench.benchmarks import suites


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command takes no arguments."""


def main(arguments: argparse.Namespace) -> None:
    together = {name: suite.summary for name, suite in suites.SUITES.items()}
    groups = {"Benchmarks": together | benchmarks.summaries(), "Methods": strategies.summaries()}
    width = max(len(name) for summaries in groups.values() for name in summaries)
    for heading, summaries in groups.items():
        print(f"{heading}:", *(f"  {name:{width}}  {text}" for name, text in summaries.items()), "", sep="\n")
    print("`fedbench info NAME` describes a benchmark's data, or a method's settings.")
