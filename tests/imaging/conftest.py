import pytest

from fedbench.utils.batching import one_thread
from tests.imaging.shrinking import shrunk


@pytest.fixture(scope="session", autouse=True)
def needs_nnunet():
    pytest.importorskip("nnunetv2", reason="needs the nnunet extra")


@pytest.fixture(scope="module", autouse=True)
def single_threaded():
    with one_thread():
        yield


@pytest.fixture(scope="session")
def tiny():
    """The protocol with next to no training."""
    return shrunk(30, rounds=3, steps=1)


@pytest.fixture(scope="session")
def quick():
    """The protocol with just enough training to learn."""
    return shrunk(100, rounds=2, steps=30)


@pytest.fixture
def narrow_networks(monkeypatch):
    """The planner's own widths would be most of a test's time."""
    from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner

    plan = ExperimentPlanner.plan_experiment

    def narrow(planner):
        planner.UNet_base_num_features = 2
        return plan(planner)

    monkeypatch.setattr(ExperimentPlanner, "plan_experiment", narrow)


@pytest.fixture
def no_mirroring(monkeypatch):
    """Eight mirrorings would be most of these tests' time."""
    monkeypatch.setattr(
        "nnunetv2.inference.predict_from_raw_data.nnUNetPredictor._internal_maybe_mirror_and_predict",
        lambda self, x: self.network(x),
    )
