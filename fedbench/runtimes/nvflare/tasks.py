"""fedbench's messages as NVFlare tasks."""

import queue
from collections.abc import Iterator

from nvflare.apis.controller_spec import ClientTask, Task
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal

from fedbench.runtimes.nvflare.job import TASK
from fedbench.runtimes.transport import Undelivered
from fedbench.utils.errors import FedbenchError


class Tasks:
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
