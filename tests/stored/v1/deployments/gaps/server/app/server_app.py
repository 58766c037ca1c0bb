"""The ServerApp of every fedbench study."""

from fedbench.benchmarks.remote.serving import serve
from fedbench.runtimes.flower.server import server_app

app = server_app(serve)
