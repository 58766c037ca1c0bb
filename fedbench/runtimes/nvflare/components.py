"""The controller and executor that carry fedbench's messages as NVFlare tasks."""

import os
import queue
from collections.abc import Iterator
from pathlib import Path

from nvflare.apis.client import Client
from nvflare.apis.controller_spec import ClientTask, Task
from nvflare.apis.executor import Executor
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal

from fedbench.runtimes import places
from fedbench.runtimes.nvflare.job import STUDY, TASK
from fedbench.runtimes.transport import Transport, Undelivered
from fedbench.utils.errors import FedbenchError

DEFAULT_SITES = "/srv/fedbench/sites"


class StudyController(Controller):
    """A subclass in a higher layer supplies `serve`."""

    def __init__(self) -> None:
        super().__init__(task_check_period=0.05)

    def serve(self, study: Path, state: Path, transport: Transport) -> None:
        raise NotImplementedError

    def control_flow(self, abort_signal: Signal, fl_ctx: FLContext) -> None:
        workspace, job = fl_ctx.get_engine().get_workspace(), fl_ctx.get_job_id()
        # NVFlare gives each submission a new folder, so only one named by the variable lets a run resume.
        state = Path(os.environ.get(places.SERVER) or Path(workspace.get_run_dir(job), "fedbench"))
        try:
            self.serve(Path(workspace.get_app_config_dir(job), STUDY), state, _Tasks(self, fl_ctx, abort_signal))
        except FedbenchError as error:
            self.system_panic(str(error), fl_ctx)

    def start_controller(self, fl_ctx: FLContext) -> None:
        """There is nothing to prepare."""

    def stop_controller(self, fl_ctx: FLContext) -> None:
        self.cancel_all_tasks()

    def process_result_of_unknown_task(
        self, client: Client, task_name: str, client_task_id: str, result: Shareable, fl_ctx: FLContext
    ) -> None:
        """A late result is dropped: its request has been sent again, and the silo answers that from disk."""


class _Tasks:
    """Implements `Transport`. A silo is the client of that name."""

    def __init__(self, controller: Controller, context: FLContext, aborted: Signal) -> None:
        self._controller, self._context, self._aborted = controller, context, aborted
        self._arrivals: queue.SimpleQueue[tuple[str, bytes | Undelivered]] = queue.SimpleQueue()

    def send(self, silo: str, message: bytes) -> bool:
        if silo not in {client.name for client in self._context.get_engine().get_clients()}:
            return False
        if self._controller.get_client_disconnect_time(silo):
            return False

        def received(client_task: ClientTask, fl_ctx: FLContext) -> None:
            result, client_task.result = client_task.result, None
            code = result.get_return_code(ReturnCode.OK)
            failure = Undelivered(f"its executor failed ({code})", crashed=True)
            self._arrivals.put((silo, bytes(result["message"]) if code == ReturnCode.OK else failure))

        def done(task: Task, fl_ctx: FLContext) -> None:
            if not any(sent.result_received_time for sent in task.client_tasks):
                self._arrivals.put((silo, Undelivered("its client is offline")))

        task = Task(TASK, Shareable({"message": message}), result_received_cb=received, task_done_cb=done)
        self._controller.send(task, self._context, [silo])
        return True

    def receive(self) -> Iterator[tuple[str, bytes | Undelivered]]:
        if self._aborted.triggered:
            raise FedbenchError("NVFlare aborted the job.")
        try:
            yield self._arrivals.get(timeout=0.2)
        except queue.Empty:
            return


class SiteExecutor(Executor):
    """A subclass in a higher layer supplies `answer`. A job cannot name the site's folder, which holds code."""

    def answer(self, folder: Path, message: bytes) -> bytes:
        raise NotImplementedError

    def execute(self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal) -> Shareable:
        folder = Path(os.environ.get(places.SITES, DEFAULT_SITES), fl_ctx.get_identity_name())
        return Shareable({"message": self.answer(folder, bytes(shareable["message"]))})
