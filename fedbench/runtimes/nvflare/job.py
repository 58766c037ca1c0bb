"""An NVFlare job folder, and the command that simulates it."""

import sys
from collections.abc import Sequence
from pathlib import Path

from fedbench.files import write_json, write_text

TASK, STUDY = "fedbench", "study"
DEFAULT_SITES = "/srv/fedbench/sites"


def write_job(folder: Path, name: str, silos: Sequence[str], quorum: int | None, patience: float, source: str) -> Path:
    """`source` is a module that defines `Controller` and `Executor`. Returns the folder for the server's study."""
    meta = {"name": name, "resource_spec": {}, "deploy_map": {"app": ["server", *silos]}}
    write_json(folder / "meta.json", meta | {"min_clients": quorum or len(silos)})
    config = folder / "app" / "config"
    workflow = {"id": "study", "path": "fedbench_job.Controller", "args": {}}
    server: dict[str, object] = {"server": {"task_request_interval": 0.1}, "workflows": [workflow], "components": []}
    # NVFlare would abort the job a minute after a client has gone, however long the study is to wait for it.
    server["dead_client_grace_period"] = patience + 60
    executor = {"path": "fedbench_job.Executor", "args": {"sites": DEFAULT_SITES}}
    client = {"executors": [{"tasks": [TASK], "executor": executor}], "components": []}
    for side, settings in (("server", server), ("client", client)):
        common = {"format_version": 2, "task_data_filters": [], "task_result_filters": []}
        write_json(config / f"config_fed_{side}.json", common | settings)
    write_text(folder / "app" / "custom" / "fedbench_job.py", source)
    return config / STUDY


def simulator_command(job: Path, workspace: Path, silos: Sequence[str]) -> list[object]:
    """A thread for each silo gives each a process that lasts the whole run."""
    module = "nvflare.private.fed.app.simulator.simulator"
    return [sys.executable, "-m", module, job, "-w", workspace, "-c", ",".join(silos), "-t", len(silos)]
