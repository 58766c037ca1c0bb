"""A node names a fault of the certificate or the clock. The server here is a plain one on loopback."""

import datetime
import http.server
import ssl
import threading

import pytest

from fedbench.runtimes.flower import keys
from fedbench.runtimes.flower.address import Address
from fedbench.runtimes.processes import environment
from fedbench.utils.errors import FedbenchError

pytest.importorskip("flwr")
from fedbench.runtimes.flower import fleet, probe


@pytest.fixture
def listening(tmp_path):
    servers = []

    def start(host="127.0.0.1"):
        keys.write_certificate(tmp_path, [], host)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tmp_path / keys.CERTIFICATE, tmp_path / keys.SERVER_KEY)
        servers.append(server := http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler))
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server.server_port

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def join(folder, host, port):
    fleet.take_part(type("Node", (), {"dismissed": False})(), folder, Address(host, port))


def test_an_expired_certificate_is_named_at_both_ends(listening, tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "VALID_DAYS", -0.5)
    with pytest.raises(FedbenchError, match="has expired"):
        join(tmp_path, "127.0.0.1", port := listening())
    with pytest.raises(FedbenchError, match="has expired"):
        probe.check_guard(Address("127.0.0.1", port), tmp_path / keys.CERTIFICATE)


def test_another_studys_certificate_is_named(listening, tmp_path):
    port = listening()
    keys.write_certificate(tmp_path, [], "127.0.0.1")
    with pytest.raises(FedbenchError, match="is not this study's"):
        join(tmp_path, "127.0.0.1", port)


def test_a_wrong_host_name_is_named(listening, tmp_path):
    with pytest.raises(FedbenchError, match="another host name than localhost"):
        join(tmp_path, "localhost", listening("fl.example.org"))


@pytest.mark.parametrize(("seconds", "words"), [(30, "s ahead of"), (-400, "s behind")])
def test_a_wrong_clock_is_named_and_a_right_one_is_not(listening, tmp_path, monkeypatch, seconds, words):
    probe.check_server(Address("127.0.0.1", port := listening()), tmp_path / keys.CERTIFICATE)
    monkeypatch.setattr(probe, "now", lambda right=probe.now: right() + datetime.timedelta(seconds=seconds))
    with pytest.raises(FedbenchError, match=f"clock is about .* {words}"):
        join(tmp_path, "127.0.0.1", port)


def test_loopback_is_exempt_from_a_proxy_and_other_exemptions_stay(monkeypatch):
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.setenv("NO_PROXY", ".example.org")
    assert environment()["no_proxy"] == environment()["NO_PROXY"] == ".example.org,127.0.0.1,localhost"
