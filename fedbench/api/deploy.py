"""A study across hospitals: writing everyone's folder, running the server, and running a site."""

import dataclasses
import hashlib
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedbench.api.run import Result, as_meant, with_model, with_traffic
from fedbench.benchmarks.own_images import OwnImages
from fedbench.channels import MASKED
from fedbench.core import privacy_of
from fedbench.datasets.harmonize.mapping import MappingSource
from fedbench.deployment import apps, disclosure, final_fit, gate, images, private, serving, table_files, tables
from fedbench.deployment.simulation import write_nvflare_job, write_sites
from fedbench.deployment.study import STATE, FinalTerms, Study
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.final.plan import LEFT_OUT
from fedbench.engine.methods import Method, MethodLike, resolve
from fedbench.engine.models import ModelLike
from fedbench.engine.options import Options
from fedbench.engine.samples.benchmark import SampleBenchmark
from fedbench.engine.tables.benchmark import TabularBenchmark
from fedbench.errors import FedbenchError, require
from fedbench.files import write_text
from fedbench.outputs import OUTPUT_MARK, check_output, output_folder
from fedbench.progress import log
from fedbench.running.perform import run_of
from fedbench.runtimes import places
from fedbench.runtimes.flower.address import Address

DEFAULT_ADDRESS, DEFAULT_REPEATS = "127.0.0.1:9092", 10
# What the commands add to a study's folders as it runs, and keys. Another study must not find them.
_OF_ONE_STUDY = (
    *("job", "server/state", "server/app", "server/ca.crt", "server/server.crt", "server/server.key", "server/nodes"),
    *(f"sites/*/{name}" for name in (STATE, "ledger.*", "ca.crt", "node.key", "study.json", table_files.TABLE)),
)


def deploy(
    benchmark: str | Path | Benchmark,
    methods: MethodLike | Sequence[MethodLike],
    out: str | Path,
    *,
    runtime: str = "flower",
    silos: Sequence[str] | None = None,
    address: str | None = None,
    insecure: bool = False,
    settings: Mapping[str, Any] | None = None,
    repeats: int | None = None,
    seed: int | None = None,
    quorum: int | None = None,
    patience: float | None = None,
    overwrite: bool = False,
    curves: bool = False,
    participation: float | None = None,
    channel: str | None = None,
    free_riders: int | None = None,
    model: ModelLike | None = None,
    train: bool = False,
    penalty: float | None = None,
) -> dict[str, Path]:
    """Write a folder for each hospital, and `server` for Flower or `job` for NVFlare. Returns them by name.

    A silo of the benchmark's dataset gets its own rows. Any other name in `silos` is a hospital that brings its table.
    An `epsilon` in `settings` covers all that a site sends in the whole study. The options from `curves` to `model`
    are `run`'s. With `train`, the study fits one final model on all rows, as `fedbench.train` does with `penalty`.
    """
    found, out = with_model(benchmark, model, None), Path(out)
    if runtime not in ("flower", "nvflare"):
        raise FedbenchError(f"A deployment runs on flower or nvflare, not {runtime!r}.")
    if runtime == "nvflare" and (address or insecure):
        raise FedbenchError("NVFlare's own provisioning sets its address and keys. Leave out --address and --insecure.")
    check_output(out, overwrite)
    where = Address.parse(address or DEFAULT_ADDRESS, not insecure) if runtime == "flower" else None
    if where:
        require("flwr", "flower")
    found = dataclasses.replace(found, budget=with_traffic(found.budget, participation, channel))
    found, resolved = resolve_all(found, methods, settings or {})
    if train:
        _check_final(found, resolved, repeats, curves)
        repeats = 1
    elif penalty is not None:
        raise FedbenchError("--penalty is for a final model. Add --train, or leave it out.")
    if repeats is None:
        # Repeats share one epsilon, so each further one adds noise to all.
        repeats = 1 if any(privacy_of(method.strategy) for method in resolved) else DEFAULT_REPEATS
        # Those of datasets are mostly bootstrap draws, which cost no training.
        repeats = found.repeats if isinstance(found, SampleBenchmark) else repeats
    seed = found.seed if seed is None else seed
    options = Options(range(repeats), seed, runtime=runtime, quorum=quorum, patience=patience)
    # The sum with a site, less the sum without it, would take that site's masks off.
    usual = 0 if found.budget.channel == MASKED else LEFT_OUT if train else found.free_riders
    options = dataclasses.replace(options, curves=curves, free_riders=usual if free_riders is None else free_riders)
    final = FinalTerms(penalty) if train else None
    study = dataclasses.replace(Study.plan(found, resolved, options, silos), simulated=False, final=final)
    if study.masked:
        _check_masks(study)
    if final:
        final_fit.plan_of(study)
    if study.secret:
        private.strategies_of(study)
    with output_folder(out, overwrite, _OF_ONE_STUDY) as folder:
        # It holds keys, and perhaps patients.
        folder.chmod(0o700)
        if where:
            _write_for_flower(dataclasses.replace(study, address=vars(where)), where, folder)
        else:
            write_sites(study, folder / "sites")
            write_nvflare_job(study, folder / "job")
    return {"server": out / ("server" if where else "job"), **{silo: out / "sites" / silo for silo in study.silos}}


def _check_final(benchmark: Benchmark, methods: Sequence[Method], repeats: int | None, curves: bool) -> None:
    if not isinstance(benchmark, TabularBenchmark) or len(methods) != 1:
        raise FedbenchError("--train takes a table benchmark, and one method.")
    if repeats not in (None, 1) or curves:
        raise FedbenchError("--train fits once, on all rows. Leave out --repeats and --curves.")


def _check_masks(study: Study) -> None:
    if study.benchmark.budget.participation < 1:
        raise FedbenchError("Sums over changing sets of silos would undo the masks. Leave out --participation.")
    if len(study.silos) < 2 + bool(study.options.free_riders):
        raise FedbenchError("Masks need two silos in every sum, and so three if one is left out in turn.")


def resolve_all(
    benchmark: Benchmark, methods: MethodLike | Sequence[MethodLike], settings: Mapping[str, Any]
) -> tuple[Benchmark, list[Method]]:
    """The benchmark with its budget changed, and the methods. Each method gets all the settings."""
    listed = methods if isinstance(methods, Sequence) and not isinstance(methods, str) else [methods]
    resolved = [resolve(as_meant(method, benchmark), settings, benchmark.budget) for method in listed]
    if len({budget for _, budget in resolved}) != 1:
        raise FedbenchError("Give one or more methods, and only settings that leave them with the same budget.")
    return dataclasses.replace(benchmark, budget=resolved[0][1]), [method for method, _ in resolved]


def _write_for_flower(study: Study, address: Address, folder: Path) -> None:
    from fedbench.runtimes.flower import deployment, keys

    server, sites = folder / "server", write_sites(study, folder / "sites")
    study.write(server)
    deployment.write_app(server / deployment.APP, apps.FLOWER_SERVER, apps.FLOWER_CLIENT)
    if address.secure:
        keys.write_keys(server, sites, address.host)
    for own, command in {server: "serve", **dict.fromkeys(sites.values(), "site")}.items():
        write_text(own / "start.sh", f'#!/bin/sh\nexec fedbench {command} "$(dirname "$0")" "$@"\n')
        (own / "start.sh").chmod(0o755)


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
    study, state = Study.read(folder), folder / STATE
    out = output_of(folder) if out is None else Path(out)
    if study.address is None or not (folder / "app").is_dir():
        raise FedbenchError(f"{folder} is not the `server` folder of a Flower deployment.")
    require("flwr", "flower")
    from fedbench.runtimes.flower import deployment

    check_output(out, overwrite)
    address = Address(**study.address)
    with serving.claimed(state):
        if changes := {key: value for key, value in (("quorum", quorum), ("patience", patience)) if value is not None}:
            options = dataclasses.replace(study.options, **changes)  # type: ignore[arg-type]
            study = dataclasses.replace(study, options=options)
            study.write(folder)
        with deployment.serving(folder, address, state) as alive:
            log.info("Listening at %s:%d for %s.", address.host, address.port, ", ".join(study.silos))
            serving.await_end(state, alive, state / deployment.LOG)
        results = {} if study.final else {method.name: _result(study, method, state) for method in study.methods}
        with output_folder(out, overwrite) as runs:
            if study.final:
                shutil.copytree(state / serving.RESULTS / study.methods[0].name, runs, dirs_exist_ok=True)
                (runs / OUTPUT_MARK).unlink()
            for name, result in results.items():
                result.save(runs / name)
                if (models := state / serving.RESULTS / name / "models").is_dir():
                    shutil.copytree(models, runs / name / models.name)
        serving.forget_replies(state)
    return results


def output_of(server: Path) -> Path:
    return server / (final_fit.OWN_MODEL if Study.read(server).final else "runs")


def _result(study: Study, method: Method, state: Path) -> Result:
    """The server has no data, so the run's hashes are made of those that the sites reported."""
    scored, sites = serving.read_scored(state, method.name)
    patients = {silo: sites[silo]["patients"] if silo in sites else 0 for silo in scored.scores.silos}
    reported = {kind: {silo: site["hashes"].get(kind) for silo, site in sites.items()} for kind in ("data", "splits")}
    hashes = {kind: hashlib.sha256(repr(parts).encode()).hexdigest() for kind, parts in reported.items()}
    scored = dataclasses.replace(scored, details={**scored.details, "deployment": sites})
    # The benchmark's own title counts the dataset's hospitals.
    benchmark = dataclasses.replace(study.benchmark, title=f"{study.benchmark.name}, at {', '.join(study.silos)}")
    return Result(run_of(benchmark, method, study.options, scored, patients, hashes), benchmark)


def site(
    folder: str | Path,
    *,
    data: str | Path | None = None,
    mapping: MappingSource = None,
    wait: float | None = None,
    min_count: int | None = None,
    max_terms: float | None = None,
) -> None:
    """Run a hospital's node until the study ends. For NVFlare, which starts its own, only check the folder.

    `data` is the hospital's table, which is harmonized into the folder first. `wait` is how many seconds to keep
    trying a server that refuses this node. `min_count` and `max_terms` set the site's disclosure rules, which stay in
    its folder: the fewest patients in any cell (3), and the most terms of a model for each row (0.33).
    """
    folder = Path(folder).resolve()
    study, state = Study.read(folder), folder / STATE
    if folder.name not in study.silos:
        raise FedbenchError(f"{folder} is not a site's folder. Those are named {', '.join(study.silos)}.")
    if mapping is not None and data is None:
        raise FedbenchError("A mapping says how to read --data, and there is none.")
    serving.refuse_seeded_noise(study, folder)
    with serving.claimed(state):
        _set_rules(study, folder, data is not None, min_count=min_count, max_terms=max_terms)
        if data is not None:
            _bring_in(Path(data), mapping, study, folder)
        node = serving.open_node(folder)
        log.info("%s", private.promise(study, folder))
        if not study.secret and (rules := disclosure.rules_in(folder, study)):
            log.info("This site allows %s.", rules)
        log.info("All that it sends is listed in %s.", folder / gate.SENT)
        if study.address is None:
            log.info("Silo %r is ready. Start its NVFlare client with %s=%s", folder.name, places.SITES, folder.parent)
            return
        require("flwr", "flower")
        from fedbench.runtimes.flower import deployment

        address = Address(**study.address)
        log.info("Silo %r is connecting to %s:%d.", folder.name, address.host, address.port)
        seconds = deployment.REFUSAL_SECONDS if wait is None else wait
        deployment.take_part(node, folder.name, folder, address, state, seconds)
        log.info("The study has ended.")
        if study.final:
            log.info("The model, with this site's own version, is in %s.", folder / final_fit.OWN_MODEL)


def _set_rules(study: Study, folder: Path, own_data: bool, **given: Any) -> None:
    changes, tabular = {key: value for key, value in given.items() if value is not None}, study.track is tables
    if changes and (study.secret or not tabular):
        raise FedbenchError("--min-count and --max-terms apply to tables, in a study without an epsilon.")
    if changes or (own_data and tabular and not study.simulated):
        dataclasses.replace(disclosure.rules_in(folder, study) or disclosure.Rules(), **changes).write(folder)


def _bring_in(path: Path, mapping: MappingSource, study: Study, folder: Path) -> None:
    if isinstance(study.benchmark, SampleBenchmark):
        raise FedbenchError("--data takes a table. This study's own file says where each silo's datasets are.")
    if isinstance(study.benchmark, OwnImages):
        images.bring_in(path, study, folder)
        return
    if not isinstance(study.benchmark, TabularBenchmark):
        raise FedbenchError(f"--data takes a table. List a centre's images in {folder / 'cases.json'}.")
    frame, report = table_files.harmonize_for(path, study, folder.name, mapping)
    log.info("%s", report)
    table_files.write_table(folder, frame, study.benchmark.synthetic)
