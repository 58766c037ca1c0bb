"""The controller and executor that an NVFlare job names. They are installed with fedbench, so a job carries no code."""

import os
from pathlib import Path

from nvflare.apis import executor
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl import controller
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal

from fedbench.api.final import serve_in
from fedbench.deployment.serving import answer
from fedbench.runtimes import places
from fedbench.runtimes.nvflare.job import STUDY
from fedbench.runtimes.nvflare.tasks import Tasks
from fedbench.utils.errors import FedbenchError

DEFAULT_SITES = "/srv/fedbench/sites"


class Controller(controller.Controller):
    def __init__(self) -> None:
        super().__init__(task_check_period=0.05)

    def control_flow(self, abort_signal: Signal, fl_ctx: FLContext) -> None:
        workspace, job = fl_ctx.get_engine().get_workspace(), fl_ctx.get_job_id()
        # NVFlare gives each submission a new folder, so only one named by the variable lets a run resume.
        state = Path(os.environ.get(places.SERVER) or Path(workspace.get_run_dir(job), "fedbench"))
        try:
            serve_in(Path(workspace.get_app_config_dir(job), STUDY), state, Tasks(self, fl_ctx, abort_signal))
        except FedbenchError as error:
            self.system_panic(str(error), fl_ctx)

    def start_controller(self, fl_ctx: FLContext) -> None:
        """There is nothing to prepare."""

    def stop_controller(self, fl_ctx: FLContext) -> None:
        self.cancel_all_tasks()

    def process_result_of_unknown_task(self, *arguments: object, **named: object) -> None:
        """Drop a late result. Its request has been sent again, and the silo answers that from disk."""


class Executor(executor.Executor):
    """A job cannot name the site's folder, since that holds code."""

    def execute(self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal) -> Shareable:
        folder = Path(os.environ.get(places.SITES, DEFAULT_SITES), fl_ctx.get_identity_name())
        return Shareable({"message": answer(folder, bytes(shareable["message"]))})
