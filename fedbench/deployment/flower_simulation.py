"""The process that holds Flower's simulation. Its argument is the number of silos."""

import sys

import joblib
import torch
from flwr.simulation import run_simulation

from fedbench.deployment.serving import answer, serve
from fedbench.runtimes.flower.simulation import client_app, server_app

if __name__ == "__main__":
    silos, wants_gpu = map(int, sys.argv[1:])
    resources = {"num_cpus": 1, "num_gpus": float(wants_gpu and torch.cuda.is_available())}
    ray = {"num_cpus": min(silos, joblib.cpu_count()), "include_dashboard": False}
    config = {"client_resources": resources, "init_args": ray}
    run_simulation(server_app(serve), client_app(answer), silos, backend_config=config)
