"""Real sites behind a proxy on 127.0.0.1 that fails one request in five."""

import http.client
import random
import threading
from collections import Counter
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from tests.deploy.sites import SITES, Deployed, weights
from tests.processes import Command

FAULTS = (429, 500, 502, 503, 504, "cut before", "cut after")


@contextmanager
def flaky_proxy(target):
    draws, faults = random.Random(0), Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            fault = draws.choice(FAULTS) if draws.random() < 0.2 else None
            if fault == "cut after" and self.path.endswith("activate-node"):
                fault = "cut before"  # the site would have to wait until the server has given that connection up
            faults[fault] += 1
            status, content = fault, b""
            if fault in (None, "cut after"):
                try:
                    with closing(http.client.HTTPConnection(target)) as onward:
                        onward.request("POST", self.path, body, dict(self.headers))
                        answer = onward.getresponse()
                        status, content = answer.status, answer.read()
                except OSError:
                    status = 502
            if not isinstance(fault, str):
                self.send_response(status)
                self.send_header("content-length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        yield proxy, faults
        proxy.shutdown()


@pytest.mark.slow
@pytest.mark.long
def test_a_run_ends_with_the_same_weights_when_one_request_in_five_fails():
    deployed = Deployed("scaffold", "--trainer.rounds=2")
    options = ["--insecure", *deployed.options]
    with flaky_proxy(deployed.address) as (proxy, faults):
        serve = ["serve", "--address", deployed.address, "--sites", ",".join(SITES), "--trainer.run_dir", "run"]
        join = ["join", "--address", f"127.0.0.1:{proxy.server_port}"]
        server = Command("server", *serve, *options)
        own = ["--data.path", "data", "--data.cache_dir", "cache"]
        sites = [Command(site, *join, "--name", site, *options, *own) for site in SITES]
        threading.Thread(target=proxy.serve_forever, daemon=True).start()  # after the forks
        assert server.status() == 0, [command.log for command in (server, *sites)]
    deployed.simulate()
    torch.testing.assert_close(weights("server/run"), weights("simulated"), rtol=0, atol=1e-6)
    assert set(faults) == {None, *FAULTS} and "Continuing without" not in server.log
