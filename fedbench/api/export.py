"""Writing a table benchmark for other tools."""

from pathlib import Path

from fedbench.adapters.card import card_text
from fedbench.adapters.frames import table_benchmark
from fedbench.adapters.parquet import configurations, write_splits, write_tables
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.options import Options
from fedbench.utils.files import write_text
from fedbench.utils.outputs import output_folder


def export(
    benchmark: str | Benchmark, out: str | Path, *, repeats: int | None = None, overwrite: bool = False
) -> dict[str, str]:
    """Write Parquet files, the splits of `repeats` repeats and a dataset card into the new folder `out`.

    Returns each silo's name for `datasets.load_dataset(out, name)`. That is its own, unless `datasets` cannot take it.
    """
    found = table_benchmark(benchmark)
    options = Options(range(found.repeats if repeats is None else repeats), found.seed)
    with output_folder(Path(out), overwrite) as folder:
        write_tables(folder, found)
        write_splits(folder, found, options.repeats)
        write_text(folder / "README.md", card_text(found, len(options.repeats)))
    return {silo: configuration.name for silo, configuration in configurations(found.silos).items()}
