"""What masks add to a deployed table study, with a process for each site over TLS on loopback.

    python perf/masks.py [PAIRS]

The study is the final GLORE model of three synthetic prostate hospitals. Each model is held to the in-process one.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import fedbench
from fedbench import benchmarks
from fedbench.runtimes.processes import free_port

WHOLE = benchmarks.get("prostate-synthetic")
BENCHMARK = WHOLE.with_dataset(WHOLE.dataset.select(*WHOLE.silos[-3:]))


def seconds_of(channel: str, expected: pd.DataFrame) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        plan = {"address": f"127.0.0.1:{free_port()}", "train": True, "channel": channel, "free_riders": 0}
        plan["with_rows"] = True
        folders, started = fedbench.deploy(BENCHMARK, "glore", Path(scratch, "study"), **plan), time.perf_counter()
        server = folders.pop("server")
        commands = [["serve", server], *(["site", folder, "--unmasked"] for folder in folders.values())]
        processes = [
            subprocess.Popen([sys.executable, "-m", "fedbench", *one], stdout=subprocess.DEVNULL) for one in commands
        ]
        try:
            if any(process.wait() for process in processes):
                sys.exit(f"The {channel} study failed.")
        finally:
            for process in processes:
                process.kill()
        found = pd.read_csv(server / "model" / "coefficients.csv")
        np.testing.assert_allclose(found["estimate"], expected["estimate"], rtol=1e-7)
        return time.perf_counter() - started


if __name__ == "__main__":
    in_process = fedbench.train(BENCHMARK, "glore", free_riders=0)
    for _ in range(int(sys.argv[1]) if sys.argv[1:] else 1):
        plain, masked = (seconds_of(channel, in_process) for channel in ("plain", "masked"))
        print(f"plain {plain:.0f} s, masked {masked:.0f} s: {masked / plain - 1:+.1%}", flush=True)
