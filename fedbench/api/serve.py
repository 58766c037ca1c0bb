"""Running the server of a Flower deployment."""

import dataclasses
import hashlib
import shutil
from pathlib import Path

from fedbench.api.final import write_final
from fedbench.api.run import Result
from fedbench.deployment import coordinator, final_fit, serving
from fedbench.deployment.study import STATE, DeployedStudy
from fedbench.engine.methods import Method
from fedbench.running.perform import run_of
from fedbench.runtimes.flower import keys
from fedbench.runtimes.flower.address import Address
from fedbench.utils.errors import FedbenchError, require
from fedbench.utils.outputs import OUTPUT_MARK, check_output, output_folder
from fedbench.utils.progress import log


def serve(
    folder: str | Path,
    out: str | Path | None = None,
    *,
    quorum: int | None = None,
    patience: float | None = None,
    overwrite: bool = False,
) -> dict[str, Result]:
    """Run a Flower deployment's server to the end, or carry on where it stopped. Each method's run goes in `out`.

    A study that trains a final model has no runs. `out` is then that model's folder, with its report.
    `quorum` and `patience` replace the study's, from now on.
    """
    folder = Path(folder).resolve()
    study, state = DeployedStudy.read(folder), folder / STATE
    study.require_current(folder)
    out = output_of(folder) if out is None else Path(out)
    if study.address is None or not (folder / keys.NODES).is_dir():
        raise FedbenchError(f"{folder} is not the `server` folder of a Flower deployment.")
    require("flwr", "flower")
    from fedbench.runtimes.flower import superlink

    check_output(out, overwrite)
    address = Address(**study.address)
    with serving.claimed(state):
        if changes := {key: value for key, value in (("quorum", quorum), ("patience", patience)) if value is not None}:
            options = dataclasses.replace(study.options, **changes)  # type: ignore[arg-type]
            study = dataclasses.replace(study, options=options)
            study.write(folder)
        with superlink.listening(folder, address) as transport:
            log.info("Listening at %s:%d for %s.", address.host, address.port, ", ".join(study.silos))
            coordinator.run_study(study, state, transport, write_final)
        results = {} if study.final else {method.name: result_of(study, method, state) for method in study.methods}
        with output_folder(out, overwrite) as runs:
            if study.final:
                shutil.copytree(state / coordinator.RESULTS / study.methods[0].name, runs, dirs_exist_ok=True)
                (runs / OUTPUT_MARK).unlink()
            for name, result in results.items():
                result.save(runs / name)
                if (models := state / coordinator.RESULTS / name / "models").is_dir():
                    shutil.copytree(models, runs / name / models.name)
        coordinator.forget_replies(state)
    return results


def output_of(server: Path) -> Path:
    return server / (final_fit.OWN_MODEL if DeployedStudy.read(server).final else "runs")


def result_of(study: DeployedStudy, method: Method, state: Path) -> Result:
    """Return a method's run. The server has no data, so its hashes are made of those that the sites reported."""
    scored, sites = coordinator.read_scored(state, method.name)
    study = study.with_data(any(site["data"] == "synthetic" for site in sites.values()))
    patients = {silo: sites[silo]["patients"] if silo in sites else 0 for silo in scored.scores.silos}
    reported = {kind: {silo: site["hashes"].get(kind) for silo, site in sites.items()} for kind in ("data", "splits")}
    hashes = {kind: hashlib.sha256(repr(parts).encode()).hexdigest() for kind, parts in reported.items()}
    scored = dataclasses.replace(scored, details={**scored.details, "deployment": sites})
    # The benchmark's own title counts the dataset's hospitals.
    benchmark = dataclasses.replace(study.benchmark, title=f"{study.benchmark.name}, at {', '.join(study.silos)}")
    # The disclosure rules may allow fewer repeats than were asked for.
    done = len(next(iter(scored.scores.values.values())))
    options = dataclasses.replace(study.options, repeats=study.options.repeats[:done])
    return Result(run_of(benchmark, method, options, scored, patients, hashes), benchmark)
