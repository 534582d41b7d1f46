import http.server
import os
import subprocess
import sys
import threading

BEHIND_A_PROXY = """
import pytest
from sdm_jax.backbones import loading
from sdm_jax.errors import UserError
from sdm_jax.sdm import hub

assert loading._find("owner/cached", "config.json").read_text() == "cached"
assert (hub.fetch("owner/cached") / "config.json").read_text() == "cached"
with pytest.raises(loading.UnreachableError, match="ProxyError.*the network"):
    loading.load_backbone("owner/other")
with pytest.raises(UserError, match="ProxyError.*the network"):
    hub.fetch("owner/other")
"""


class Proxy(http.server.BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.send_error(403)


def test_a_proxy_that_refuses_gives_the_cached_model_or_one_message(tmp_path):
    """The real client runs against a local proxy, since what it raises is the point."""
    repository, commit = tmp_path / "hub" / "models--owner--cached", "a" * 40
    files = {f"snapshots/{commit}/{x}": "cached" for x in ("config.json", "model.safetensors")}
    for name, text in (files | {"refs/main": commit}).items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(text)
    env = {k: x for k, x in os.environ.items() if "HF_" not in k and "PROXY" not in k.upper()}
    with http.server.HTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        env |= dict(HF_HOME=str(tmp_path), HF_ENDPOINT=f"https://{address}")
        env |= dict(HTTPS_PROXY=f"http://{address}", HF_HUB_DISABLE_TELEMETRY="1")
        command = [sys.executable, "-c", BEHIND_A_PROXY]
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        server.shutdown()
    assert done.returncode == 0, done.stderr[-4000:]
