"""Starts a Ray head and two workers, and runs on them. It is run inside a network namespace, with a folder."""

import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil

from fedbench.engine.options import Options
from fedbench.engine.workers import map_calls
from fedbench.utils.errors import FedbenchError
from tests.runtimes.support import assert_same, in_process, method_of, small, wait_for

ADDRESS = "127.0.0.1:6379"
# The first worker to train notes who it is, and stalls until it is killed.
METHOD = """
import os, pathlib, time
from fedbench.strategies.scaffold import Scaffold

class Stalling(Scaffold):
    def local(self, silo, weights, control):
        note = pathlib.Path({note!r})
        if os.getpid() != {driver} and not note.exists():
            note.write_text(str(os.getpid()))
            time.sleep(600)
        return super().local(silo, weights, control)
"""


def start(*arguments, **variables):
    subprocess.run(
        ["ray", "start", "--object-store-memory=100000000", *arguments], check=True, env=os.environ | variables
    )


def kill_machine(note, killed):
    wait_for(lambda: note.exists() and note.read_text(), "a worker to start training")
    raylet = next(one for one in psutil.Process(int(note.read_text())).parents() if one.name() == "raylet")
    for process in [raylet, *raylet.children(recursive=True)]:
        process.kill()
    killed.append(raylet.pid)


def main(folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this must not see a network"
    import ray

    start("--head", "--port=6379", "--num-cpus=0", "--include-dashboard=false")
    # Ray only counts GPUs, so a worker can offer one that it does not have.
    for _ in range(2):
        start(
            f"--address={ADDRESS}",
            "--num-cpus=1",
            "--num-gpus=1",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1",
            CUDA_VISIBLE_DEVICES="0",
        )
    note, killed = folder / "worker", []
    (folder / "stalling.py").write_text(METHOD.format(note=str(note), driver=os.getpid()))
    benchmark = small(trials=2)
    method = method_of(benchmark, folder / "stalling.py")
    threading.Thread(target=kill_machine, args=(note, killed), daemon=True).start()
    on_ray = Options(range(6), 7, chunk=2, ray_address=ADDRESS)
    assert_same(in_process(benchmark, method, on_ray), in_process(benchmark, method, Options(range(6), 7)))
    found = {"killed": len(killed), "still connected": ray.is_initialized()}
    (folder / "found.json").write_text(json.dumps(found))
    # Ray can abort when a process that had a task retried connects again.
    subprocess.run([sys.executable, *sys.orig_argv[1:], "connected"], check=True)


def while_connected(folder):
    import ray

    found, on_ray = json.loads((folder / "found.json").read_text()), Options(range(6), 7, ray_address=ADDRESS)

    def refuse():
        raise FedbenchError("Mend it.")

    ray.init(ADDRESS)
    found["gpus"] = list(map_calls(lambda: len(ray.get_gpu_ids()), [(), ()], on_ray, gpus=1))
    try:
        list(map_calls(refuse, [()], on_ray))
    except FedbenchError as error:
        found["error"] = str(error)
    (folder / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    (while_connected if sys.argv[2:] else main)(Path(sys.argv[1]))
