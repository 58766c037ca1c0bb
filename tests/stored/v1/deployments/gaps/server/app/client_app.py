"""The ClientApp of every fedbench study."""

from fedbench.benchmarks.remote.apps import answer
from fedbench.runtimes.flower.client import client_app

app = client_app(answer)
