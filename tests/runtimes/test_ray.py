import json
import sys

import pytest

from fedbench.engine.options import Options
from fedbench.engine.workers import map_calls
from fedbench.runtimes.processes import free_port, isolation, last_lines, running
from fedbench.utils.errors import FedbenchError
from tests.runtimes.support import LONG

pytest.importorskip("ray")


@pytest.mark.slow
def test_a_cluster_gives_the_local_result_though_a_worker_is_killed(tmp_path, namespace, nothing_left, pytestconfig):
    if "--pid" not in isolation():
        pytest.skip("needs a namespace of processes, to end the daemons that `ray start` leaves")
    command = [sys.executable, "-m", "tests.runtimes.ray_scenario", tmp_path]
    with running(command, tmp_path / "log", {"PYTHONPATH": pytestconfig.rootpath}, isolated=True) as process:
        assert process.wait(LONG) == 0, last_lines(tmp_path / "log", 40)
    found = json.loads((tmp_path / "found.json").read_text())
    assert found == {"killed": 1, "still connected": False, "gpus": [1, 1], "error": "Mend it."}


@pytest.mark.parametrize("address", ["127.0.0.1:{port}", "local", "127.0.0.1:none"])
def test_a_wrong_address_is_refused_before_ray_starts(address, monkeypatch):
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))
    options = Options(range(1), 0, ray_address=address.format(port=free_port()))
    with pytest.raises(FedbenchError, match="No Ray cluster answers"):
        list(map_calls(abs, [(1,)], options))
