"""`gradcast serve` in a process of its own, on loopback."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection


class ServerClient:
    def __init__(self, port, process_id):
        self.port = port
        self.process_id = process_id

    def connect(self):
        return HTTPConnection("127.0.0.1", self.port, timeout=60)

    def request(self, method, path, body=None, headers=None):
        with closing(self.connect()) as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def post_predict(self, body, headers=None):
        """Send a list as the request's `rows`, and any other `body` as it is."""
        body = json.dumps({"rows": body}, default=str) if isinstance(body, list) else body
        status, text = self.request("POST", "/predict", body, headers)
        return status, json.loads(text)

    def get_health(self):
        return json.loads(self.request("GET", "/health")[1])

    def get_metric(self, name):
        match = re.search(rf"^{re.escape(name)} (.+)$", self.request("GET", "/metrics")[1], re.MULTILINE)
        return float(match[1]) if match else 0.0

    def wait_for_health(self, **health):
        wait_until(lambda: health.items() <= self.get_health().items())


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def run_server(model_directory, *options, **environment):
    log_path = model_directory.with_name(model_directory.name + ".log")
    command = [sys.executable, "-m", "gradcast", "serve", model_directory, "--port", "0", "--poll", "0.005", *options]
    with log_path.open("w") as file, subprocess.Popen(command, stderr=file, env=os.environ | environment) as process:
        try:
            wait_until(lambda: "http://" in log_path.read_text() or process.poll() is not None)
            match = re.search(r"http://127\.0\.0\.1:(\d+)", log_path.read_text())
            assert match, log_path.read_text()
            yield ServerClient(int(match[1]), process.pid)
        finally:
            process.terminate()
    assert "Traceback" not in log_path.read_text()
