"""Running a hospital's part in a study."""

import dataclasses
from pathlib import Path
from typing import Any

from fedbench.benchmarks.own_images import OwnImages
from fedbench.data.tables import Tables
from fedbench.data.torch_datasets import TorchDatasets
from fedbench.deployment import disclosure, final_fit, gate, images, joining, private, serving, table_files, tables
from fedbench.deployment.study import STATE, Study
from fedbench.reading.mapping import MappingSource
from fedbench.runtimes import places
from fedbench.runtimes.flower.address import Address
from fedbench.small_cells import Rules
from fedbench.utils.errors import FedbenchError, require
from fedbench.utils.progress import log


def site(
    folder: str | Path,
    *,
    data: str | Path | None = None,
    mapping: MappingSource = None,
    synthetic: bool = False,
    unmasked: bool = False,
    wait: float | None = None,
    min_count: int | None = None,
    max_terms: float | None = None,
) -> None:
    """Join a study, and run a hospital's node until it ends. For NVFlare, which starts its own, only join.

    `data` is the hospital's table, which is read into the folder first. It is taken as real, unless `synthetic` is set.
    `unmasked` agrees to a study without masks. `wait` is how many seconds to keep trying a server that refuses this
    node. `min_count` and `max_terms` set the site's disclosure rules, which stay in its folder: the fewest patients in
    any cell (3), and the most terms of a model for each patient (0.33).
    """
    folder = Path(folder).resolve()
    study = joining.read_study(folder)
    if folder.name not in study.silos:
        raise FedbenchError(f"{folder} is not a site's folder. Those are named {', '.join(study.silos)}.")
    if data is None and (mapping is not None or synthetic):
        raise FedbenchError("--mapping and --synthetic describe the file that --data names, and there is none.")
    with serving.claimed(folder / STATE):
        if not joining.has_joined(folder):
            # An earlier study's table was read for that study's outcome, levels and patients.
            joining.join(folder, study, unmasked, (*_brought(study), final_fit.OWN_MODEL, private.EXACT_SCORES))
        _set_rules(study, folder, data is not None or not study.with_rows, min_count=min_count, max_terms=max_terms)
        if data is not None:
            _bring_in(Path(data), mapping, synthetic, study, folder)
        node = serving.open_node(folder, study)
        log.info("This site's data is %s. %s", node.data, private.promise(study, folder))
        if not study.secret and (rules := disclosure.rules_in(folder, study)):
            log.info("This site allows %s.", rules)
        log.info("All that it sends is listed in %s.", folder / gate.SENT)
        if study.address is None:
            log.info("Silo %r is ready. Start its NVFlare client with %s=%s", folder.name, places.SITES, folder.parent)
            return
        require("flwr", "flower")
        from fedbench.runtimes.flower import fleet

        address = Address(**study.address)
        log.info("Silo %r is connecting to %s:%d.", folder.name, address.host, address.port)
        fleet.take_part(node, folder, address, fleet.REFUSAL_SECONDS if wait is None else wait)
        log.info("The study has ended.")
        if study.final:
            log.info("The model, with this site's own version, is in %s.", folder / final_fit.OWN_MODEL)


def options_for(folder: Path) -> str:
    """Return the options with which a hospital first starts its new folder."""
    study = Study.read(folder)
    data = f" --data {'FILE' if study.track is tables else 'FOLDER'}" if _brought(study) else ""
    return data + ("" if study.masked else " --unmasked")


def _brought(study: Study) -> list[str]:
    """Return the file that `data` must fill in a new folder, if there is one."""
    files = {table_files.TABLE: study.track is tables, images.CASES: isinstance(study.benchmark, OwnImages)}
    return [name for name, needed in files.items() if needed and not study.with_rows]


def _set_rules(study: Study, folder: Path, own_data: bool, **given: Any) -> None:
    changes, tabular = {key: value for key, value in given.items() if value is not None}, study.track is tables
    if changes and (study.secret or not tabular):
        raise FedbenchError("--min-count and --max-terms apply to tables, in a study without an epsilon.")
    if changes or (own_data and tabular):
        disclosure.write_rules(dataclasses.replace(disclosure.rules_in(folder, study) or Rules(), **changes), folder)


def _bring_in(path: Path, mapping: MappingSource, synthetic: bool, study: Study, folder: Path) -> None:
    if isinstance(study.benchmark.data, TorchDatasets):
        raise FedbenchError("--data takes a table. This study's own file says where each silo's datasets are.")
    if isinstance(study.benchmark, OwnImages):
        if not isinstance(mapping, str | Path | None):
            raise FedbenchError("For images, a mapping is the file of a table with the columns case and patient.")
        images.bring_in(path, study, folder, synthetic, None if mapping is None else Path(mapping))
    elif isinstance(study.benchmark.data, Tables):
        table_files.bring_in(path, study, folder, mapping, synthetic)
    else:
        raise FedbenchError(f"--data takes a table. List a centre's images in {folder / images.CASES}.")
