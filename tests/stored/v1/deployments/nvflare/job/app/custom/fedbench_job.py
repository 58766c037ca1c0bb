"""The controller and executor of every fedbench study."""

from fedbench.benchmarks.remote.serving import answer, serve_in
from fedbench.runtimes.nvflare.components import SiteExecutor, StudyController


class Controller(StudyController):
    serve = staticmethod(serve_in)


class Executor(SiteExecutor):
    answer = staticmethod(answer)
