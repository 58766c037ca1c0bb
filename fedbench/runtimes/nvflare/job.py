"""An NVFlare job folder, and the command that simulates it."""

import sys
from collections.abc import Sequence
from pathlib import Path

from fedbench.utils.files import write_json

TASK, STUDY = "fedbench", "study"
CONTROLLER, EXECUTOR = "fedbench.api.nvflare_job.Controller", "fedbench.api.nvflare_job.Executor"


def write_job(folder: Path, name: str, silos: Sequence[str], quorum: int | None, patience: float) -> Path:
    """Write a job without custom code, and return its folder for the server's study."""
    meta = {"name": name, "resource_spec": {}, "deploy_map": {"app": ["server", *silos]}}
    write_json(folder / "meta.json", meta | {"min_clients": quorum or len(silos)})
    config = folder / "app" / "config"
    workflow = {"id": "study", "path": CONTROLLER, "args": {}}
    server: dict[str, object] = {"server": {"task_request_interval": 0.1}, "workflows": [workflow], "components": []}
    # NVFlare would abort the job a minute after a client has gone, however long the study is to wait for it.
    server["dead_client_grace_period"] = patience + 60
    client = {"executors": [{"tasks": [TASK], "executor": {"path": EXECUTOR, "args": {}}}], "components": []}
    for side, settings in (("server", server), ("client", client)):
        common = {"format_version": 2, "task_data_filters": [], "task_result_filters": []}
        write_json(config / f"config_fed_{side}.json", common | settings)
    return config / STUDY


def prepare_simulator(job: Path, workspace: Path, silos: Sequence[str]) -> list[object]:
    """Allow the job's two classes in the workspace, and return the simulator's command."""
    policy = {"format_version": 2, "class_allow_list": [CONTROLLER, EXECUTOR]}
    write_json(workspace / "local" / "resources.json", policy)
    # A thread for each silo gives each a process that lasts the whole run.
    module = "nvflare.private.fed.app.simulator.simulator"
    return [sys.executable, "-m", module, job, "-w", workspace, "-c", ",".join(silos), "-t", len(silos)]
