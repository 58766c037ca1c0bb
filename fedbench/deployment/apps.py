"""The source of the modules that a framework loads. They only join fedbench's study to that framework's classes."""

from pathlib import Path

FLOWER_SERVER = '''\
"""The ServerApp of every fedbench study."""

from fedbench.api.final import serve
from fedbench.runtimes.flower.server import server_app

app = server_app(serve)
'''

FLOWER_CLIENT = '''\
"""The ClientApp of every fedbench study."""

from fedbench.deployment.apps import answer
from fedbench.runtimes.flower.client import client_app

app = client_app(answer)
'''

NVFLARE = '''\
"""The controller and executor of every fedbench study."""

from fedbench.api.final import serve_in
from fedbench.deployment.serving import answer
from fedbench.runtimes.nvflare.components import SiteExecutor, StudyController


class Controller(StudyController):
    serve = staticmethod(serve_in)


class Executor(SiteExecutor):
    answer = staticmethod(answer)
'''


def answer(folder: Path, message: bytes) -> bytes:
    """Imports torch only when it is called, which a ClientApp that relays its message never does."""
    from fedbench.deployment import serving

    return serving.answer(folder, message)
