"""What a run was, and the command that runs it again."""

import shlex

import pandas as pd

from fedbench.core.stress import DROPOUT, amount_of
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.scores import FILED
from fedbench.models.choice import BUILT_IN, OWN
from fedbench.report.page import Block, Code, Table
from fedbench.running.manifest import REFERENCES, budget_differences
from fedbench.running.run import SOURCE, Run
from fedbench.running.stated import as_it_ran

_FLAGS = ("participation", "channel", "stress")


def command_of(run: Run, standard: Benchmark, folder: str = "") -> str | None:
    """Return the command that repeats a run.

    `standard` has the protocol's own budget. `folder` holds the run's files. A Python object has no command.
    """
    manifest, ran = run.manifest, as_it_ran(standard, run)
    files = {key: f"{folder}{key}.py" for key in run.sources}
    model = manifest.model and (manifest.model.name if manifest.model.kind in BUILT_IN else files.get("model"))
    if (
        not (manifest.built_in or run.source)
        or (manifest.model and manifest.model.kind != OWN and not model)
        or (manifest.protocol and "benchmark" not in files)
    ):
        return None
    # Any run has the references beside its method.
    method = folder + SOURCE if run.source else "fedavg" if manifest.method == REFERENCES else manifest.method
    changed = {key: value for key, (value, _) in budget_differences(manifest.budget, ran.budget).items()}
    if amount_of(DROPOUT, changed.get("stress")):
        changed.pop("participation", None)
    options = {
        "model": model,
        "encoder": manifest.model and manifest.model.encoder,
        **{flag: changed.pop(flag, None) for flag in _FLAGS},
        "repeats": manifest.repeats if manifest.repeats != ran.repeats else None,
        "seed": manifest.seed if manifest.seed != ran.seed else None,
        "free-riders": manifest.free_riders if manifest.free_riders < ran.free_riders else None,
        "runtime": manifest.runtime if manifest.runtime in ("flower", "nvflare") else None,
        "device": manifest.device,
    }
    words = ["fedbench", "run", files.get("benchmark", manifest.benchmark), "--method", method]
    words += [word for flag, value in options.items() if value is not None for word in (f"--{flag}", str(value))]
    words += [word for key, value in (manifest.settings | changed).items() for word in ("--set", f"{key}={value}")]
    return shlex.join(words)


def stated(values: object) -> str:
    """A manifest's details may hold anything in the place of a mapping."""
    pairs = values.items() if isinstance(values, dict) else ()
    return ", ".join(f"{key}={value}" for key, value in pairs if value is not None)


def facts_table(facts: dict[str, str]) -> Table:
    return Table(pd.DataFrame([pair for pair in facts.items() if pair[1]], columns=["what", "value"]))


def what_ran(run: Run, standard: Benchmark, folder: str = "") -> list[Block]:
    manifest = run.manifest

    tally = manifest.details.get("tuning")
    tried = [one for one in tally if isinstance(one, dict)] if isinstance(tally, list) else []
    facts = {
        "benchmark": f"{manifest.benchmark}, version {manifest.benchmark_version}",
        "model": manifest.model.name if manifest.model and manifest.model.kind != OWN else "the benchmark's own",
        "encoder": manifest.encoder or "",
        "fixed settings": stated(manifest.settings) or "none",
        "chosen by tuning": "; ".join(
            f"{stated(one.get('settings'))} in {one.get('chosen')} of the repeats" for one in tried if one.get("chosen")
        ),
        "budget": stated(manifest.budget),
        "seed": str(manifest.seed),
        "repeats": f"{manifest.repeats:,}",
        "runtime": "one process" if manifest.runtime == "local" else manifest.runtime,
        "versions": stated(manifest.packages),
    }
    table = facts_table(facts)
    if set(run.scores.values) <= set(FILED):
        return [table, "`fedbench verify` fits them again. That takes the boosting extra."]
    if command := command_of(run, standard, folder):
        return [table, "This command runs it again:", Code(command)]
    return [table, "No command runs it again, because it came from Python objects or from another pipeline."]
