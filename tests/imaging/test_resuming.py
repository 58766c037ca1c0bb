import dataclasses
import pickle
import resource
import subprocess
import sys
import time

import psutil
import pytest
import torch

from fedbench.benchmarks.picai import DESIGN
from fedbench.engine.methods import resolve
from fedbench.imaging.jobs import train_fold
from fedbench.imaging.protocol import ScanEvaluator
from fedbench.runtimes.store import Store
from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import sha256_of

# Trains a pickled job in a pool's worker, which has an augmentation worker of its own. It stalls in the second silo's
# second round, to await its end.
CHILD = """
import pathlib, pickle, sys, time
import joblib

def work(folder):
    from fedbench.utils.batching import one_thread
    from fedbench.imaging.jobs import train_fold
    from fedbench.learners.imaging.model import SegmentationModel

    steps, loss_on = [], SegmentationModel._loss_on

    def stalling(model, batch):
        steps.append(1)
        if len(steps) == 8:
            (folder / "stalled").touch()
            time.sleep(100)
        return loss_on(model, batch)

    SegmentationModel._loss_on = stalling
    with one_thread():
        train_fold(pickle.loads((folder / "job").read_bytes()))

joblib.externals.loky.get_reusable_executor(1).submit(work, pathlib.Path(sys.argv[1])).result()
"""


@pytest.fixture(scope="module")
def job_in(tiny):
    benchmark = tiny.with_budget(steps=2)
    method, _ = resolve("scaffold", {}, benchmark.budget)
    return lambda root: ScanEvaluator(benchmark).ensemble(DESIGN.federated, method, 0, root).jobs[0]


@pytest.fixture(scope="module")
def undisturbed(job_in, tmp_path_factory):
    train_fold(job := job_in(tmp_path_factory.mktemp("undisturbed")))
    return job.load(3)[1]


@pytest.mark.slow
def test_killed_mid_round_it_resumes_to_the_same_weights_and_leaves_no_worker(job_in, undisturbed, tmp_path):
    job = job_in(tmp_path)
    learner = job.conditions.learner
    learner = dataclasses.replace(learner, recipe=dataclasses.replace(learner.recipe, workers=1))
    conditions = dataclasses.replace(job.conditions, learner=learner)
    (tmp_path / "job").write_bytes(pickle.dumps(dataclasses.replace(job, conditions=conditions)))
    with subprocess.Popen([sys.executable, "-c", CHILD, tmp_path]) as child:
        try:
            while not (tmp_path / "stalled").exists():
                assert child.poll() is None
                time.sleep(0.1)
            workers = psutil.Process(child.pid).children(recursive=True)
        finally:
            child.kill()
    first_round = job.checkpoint(1).stat().st_mtime_ns
    assert not job.checkpoint(2).exists()
    assert len(list((job.folder / "journal").iterdir())) == 3

    train_fold(job)
    assert torch.equal(job.load(3)[1], undisturbed)
    assert job.checkpoint(1).stat().st_mtime_ns == first_round
    assert not (job.folder / "journal").exists()
    assert len(workers) >= 2
    _, running = psutil.wait_procs(workers, timeout=20)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in running)


@pytest.mark.slow
def test_a_full_disk_loses_no_checkpoint(job_in, undisturbed, tmp_path, monkeypatch):
    job, save, limits = job_in(tmp_path), Store.put, resource.getrlimit(resource.RLIMIT_FSIZE)

    def cut_short_in_round_two(store, name, record):
        try:
            if record["memory"]["rounds"] == 2:
                resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
            save(store, name, record)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch, pytest.raises(FedbenchError, match="Make room"):
        patch.setattr(Store, "put", cut_short_in_round_two)
        train_fold(job)
    first_round = sha256_of(job.checkpoint(1))
    assert len(list((job.folder / "journal").iterdir())) == 2

    train_fold(job)
    assert sha256_of(job.checkpoint(1)) == first_round
    assert torch.equal(job.load(3)[1], undisturbed)
