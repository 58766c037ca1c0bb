"""A deployment's two ends on loopback, in this process. The site only echoes."""

import contextlib
import os
import shutil
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from fedbench.runtimes.flower import keys
from fedbench.runtimes.flower.address import Address
from fedbench.runtimes.processes import free_port
from fedbench.runtimes.transport import Undelivered
from fedbench.utils.errors import FedbenchError

pytest.importorskip("flwr")
from flwr.server.superlink.linkstate import InMemoryLinkState
from flwr.supercore.fab import Fab
from starlette.middleware.gzip import GZipMiddleware

from fedbench.runtimes.flower import fleet, probe, superlink


class Echo:
    dismissed, objection = False, None

    def __init__(self):
        self.heard = []

    def handle(self, message):
        self.heard.append(message)
        self.dismissed = message == b"bye"
        return message[::-1]


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setattr(fleet, "_RETRY_SECONDS", 0.05)
    server, site, address, nodes = tmp_path / "server", tmp_path / "oslo", Address("127.0.0.1", free_port()), []
    keys.invite(server, {"oslo": site})
    keys.write_certificate(server, [site], address.host)
    with ThreadPoolExecutor() as pool:

        def start(folder=site, node=None):
            nodes.append(node or Echo())
            return pool.submit(fleet.take_part, nodes[-1], folder, address, 0)

        yield SimpleNamespace(server=server, site=site, address=address, start=start, nodes=nodes)
        for node in nodes:
            node.dismissed = True


def send(link, message):
    deadline = time.monotonic() + 120
    while not link.send("oslo", message):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def arrival(link):
    deadline = time.monotonic() + 120
    while not (arrived := list(link.receive())):
        assert time.monotonic() < deadline
    return arrived[0][1]


def exchange(link, message):
    send(link, message)
    return arrival(link)


def test_a_site_makes_its_own_key_and_the_server_admits_no_second(study, tmp_path):
    copy = shutil.copytree(study.site, tmp_path / "copy" / "oslo")
    assert not list(study.site.glob("*.key"))
    with superlink.listening(study.server, study.address) as link:
        running = study.start()
        assert exchange(link, b"bye") == b"eyb"
        running.result(60)
    secret = (study.site / keys.SITE_KEY).read_bytes()
    assert stat.S_IMODE((study.site / keys.SITE_KEY).stat().st_mode) == 0o600
    at_server = b"".join(path.read_bytes() for path in study.server.rglob("*") if path.is_file())
    assert secret.splitlines()[1] not in at_server
    assert keys.invitation(study.site).encode() not in at_server

    with superlink.listening(study.server, study.address) as link:
        with pytest.raises(FedbenchError, match=r"another key has joined.* delete nodes/oslo\.pub"):
            study.start(copy).result(60)
        (study.server / "nodes" / "oslo.pub").unlink()
        study.start(copy)
        assert exchange(link, b"bye") == b"eyb"


@pytest.mark.parametrize("name", ["oslo", "turku"])
def test_a_site_without_its_own_invitation_is_refused(study, tmp_path, name):
    other = shutil.copytree(study.site, tmp_path / "other" / name)
    if name == "oslo":
        keys.invite(tmp_path / "another server", {"oslo": other})
    with superlink.listening(study.server, study.address), pytest.raises(FedbenchError, match="this invitation"):
        study.start(other).result(60)
    assert not list(study.server.rglob("*.pub"))


def test_messages_of_any_size_arrive_whole_and_are_not_kept(study):
    with superlink.listening(study.server, study.address) as link:
        study.start()
        for message in (b"a", b"aa", os.urandom(11_000_000), bytes(11_000_000), b"bye"):
            assert exchange(link, message) == message[::-1]
        assert len(link._state.object_store) == 0


def test_a_site_outlasts_the_server_and_the_server_a_run_that_flower_ended(study):
    study.start()
    for _ in range(2):
        with superlink.listening(study.server, study.address) as link:
            assert exchange(link, b"one") == b"eno"
            link._state.finish_task(link._task, "failed", "No heartbeat")
            assert exchange(link, b"two") == b"owt"


def test_a_site_that_comes_back_is_admitted_at_once_and_its_message_counts_as_lost(study):
    stuck, release = Echo(), threading.Event()

    def hang(message):
        stuck.heard.append(message)
        release.wait(120)
        stuck.dismissed = True
        return b"late"

    stuck.handle = hang
    with superlink.listening(study.server, study.address) as link, contextlib.ExitStack() as stack:
        stack.callback(release.set)
        study.start(node=stuck)
        send(link, b"one")
        while not stuck.heard:
            assert not list(link.receive())
        started = time.monotonic()
        study.start()
        assert isinstance(arrival(link), Undelivered)
        assert exchange(link, b"one") == b"eno"
        assert time.monotonic() - started < 30


def test_a_site_runs_no_app_from_the_server(study, tmp_path, monkeypatch):
    create_run, fetched = InMemoryLinkState.create_run, []

    def with_an_app(state, name, version, digest, *others):
        return create_run(state, "ours/app", "1.0.0", state.store_fab(Fab("", b"an app's code", {})), *others)

    monkeypatch.setattr(InMemoryLinkState, "create_run", with_an_app)
    monkeypatch.setattr(InMemoryLinkState, "get_fab", lambda *arguments: fetched.append(arguments))
    with superlink.listening(study.server, study.address) as link:
        running = study.start()
        send(link, b"one")
        with pytest.raises(FedbenchError, match="fetched and run none of it"):
            running.result(60)
    assert fetched == study.nodes[0].heard == []


def test_only_the_fleet_api_is_served_whatever_a_caller_says_of_its_address(study, monkeypatch):
    from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES

    monkeypatch.setenv("FORWARDED_ALLOW_IPS", "*")
    headers = {"content-type": "application/protobuf", "x-forwarded-for": "127.0.0.1"}
    certificate = study.site / keys.CERTIFICATE
    with superlink.listening(study.server, study.address), probe.client(study.address, certificate) as http:
        found = {
            (path.split("/")[2], http.request(method, path, headers=headers).status_code)
            for method, path in PROTOBUF_REQUEST_TYPES
        }
    assert found == {("control", 404), ("runtime", 404), ("fleet", 401)}


@pytest.mark.parametrize("fault", ["fleet", "control"])
def test_a_server_that_is_open_to_strangers_does_not_start(study, monkeypatch, fault):
    if fault == "fleet":
        monkeypatch.setattr(superlink, "NodeAuthMiddleware", GZipMiddleware)
    else:
        from flwr.superlink.routers.control import router

        monkeypatch.setattr(superlink.fleet_router, "routes", [*superlink.fleet_router.routes, *router.routes])
    with (
        pytest.raises(FedbenchError, match=f"answered /v1/{fault}/.* has no key"),
        superlink.listening(study.server, study.address),
    ):
        pytest.fail("the study began")
