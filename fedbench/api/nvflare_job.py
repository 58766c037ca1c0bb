"""The controller and executor that an NVFlare job names. They are installed with fedbench, so a job carries no code."""

from fedbench.api.final import serve_in
from fedbench.deployment.serving import answer
from fedbench.runtimes.nvflare.components import SiteExecutor, StudyController


class Controller(StudyController):
    serve = staticmethod(serve_in)


class Executor(SiteExecutor):
    answer = staticmethod(answer)
