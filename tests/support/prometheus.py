"""A real Prometheus on loopback, and its tool ``promtool``."""

import contextlib
import http.client
import http.server
import json
import subprocess
import urllib.parse
from pathlib import Path

import yaml

from tests.support.git_servers import HOST, Server
from tests.support.ports import free_port
from tests.support.waiting import wait_for

PROJECT = Path(__file__).parents[2]
EXAMPLES = PROJECT / "examples" / "monitoring"


def _find(script, *arguments):
    command = [PROJECT / "ci" / script, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout[:-1]


def promtool(*arguments, stdin=""):
    """Run ``promtool`` in the folder of the examples, and fail with its output if it does."""
    command = [_find("find-promtool"), *arguments]
    done = subprocess.run(command, cwd=EXAMPLES, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def alert_rules():
    groups = yaml.safe_load((EXAMPLES / "alerts.yml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


def dashboard_queries():
    panels = json.loads((EXAMPLES / "dashboard.json").read_text())["panels"]
    return [target for panel in panels for target in panel.get("targets", ())]


class _Page(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.server.pages[self.path[1:]]().encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Prometheus:
    def __init__(self, port):
        self._port = port

    def get(self, path, **parameters):
        """Return the HTTP status and the body."""
        with contextlib.closing(http.client.HTTPConnection(HOST, self._port, timeout=60)) as client:
            client.request("GET", f"{path}?{urllib.parse.urlencode(parameters)}")
            response = client.getresponse()
            return response.status, response.read()

    def is_ready(self):
        with contextlib.suppress(OSError):
            return self.get("/-/ready")[0] == 200
        return False

    def query(self, expression):
        """Return the labels and the value of each series that has a number now."""
        code, body = self.get("/api/v1/query", query=expression)
        assert code == 200, body
        found = ((one["metric"], one["value"][1]) for one in json.loads(body)["data"]["result"])
        return [(labels, float(value)) for labels, value in found if value != "NaN"]


@contextlib.contextmanager
def scraping(folder, **pages):
    """Run a Prometheus that scrapes the text that each of `pages` returns, and yield it."""
    with Server(_Page) as server:
        server.pages = pages
        targets = [{"targets": [f"{HOST}:{server.port}"]}]
        jobs = [
            {"job_name": name, "metrics_path": f"/{name}", "static_configs": targets}
            for name in pages
        ]
        config = {
            "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
            "rule_files": [str(EXAMPLES / "alerts.yml")],
            "scrape_configs": jobs,
        }
        folder.mkdir()
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        port = free_port()
        command = [
            _find("find-program", "prometheus"),
            f"--config.file={folder}/prometheus.yml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address={HOST}:{port}",
            "--log.level=warn",
        ]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
            try:
                prometheus = Prometheus(port)
                wait_for(prometheus.is_ready, "Prometheus to start", interval=0.2)
                yield prometheus
            finally:
                process.kill()
