"""The alert rules and the dashboard, against a real Prometheus that scrapes the daemon's HTTP port."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import requests
import yaml

from tests.support.stats import AWKWARD_NAME, serving
from tools.cluster import CHART
from tools.servers import accepts, free_port, running, wait_until

RULES = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
PANEL_QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


@pytest.fixture(scope="module")
def query(make_directory):
    directory, port = make_directory(), free_port()

    def ask(expression):
        answer = requests.get(f"http://127.0.0.1:{port}/api/v1/query", {"query": expression}, timeout=20)
        return answer.json()["data"]["result"] if answer.ok else []

    with serving() as address:
        job = {"job_name": "casfs", "scrape_interval": "1s", "static_configs": [{"targets": [address]}]}
        (directory / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        with running([*command, f"--web.listen-address=127.0.0.1:{port}"], directory, lambda: accepts(port)):
            wait_until(lambda: ask("rate(casfs_fuse_reads_total[1m])"), "two scrapes")
            yield ask


def test_prometheus_scrapes_figures_and_names(query):
    assert query('casfs_tier_hits_total{tier="disk"}')[0]["value"][1] == "9999"
    assert {series["metric"]["image"] for series in query("casfs_image_size_bytes")} == {"torch:latest", AWKWARD_NAME}


def test_every_dashboard_query_returns_data(query):
    filled = [q.replace("$instance", ".*").replace("$__rate_interval", "1m") for q in PANEL_QUERIES]
    assert [expression for expression in filled if not query(expression)] == []
    assert query(re.fullmatch(r"label_values\((\w+), instance\)", DASHBOARD["templating"]["list"][1]["query"])[1])


def test_every_series_that_an_alert_selects_exists(query):
    selectors = [s for rule in RULES for s in re.findall(r"(?:casfs_\w+|\bup)(?:\{.*?\})?", rule["expr"])]
    assert len(selectors) >= len(RULES)
    assert [selector for selector in selectors if not query(selector)] == []


def test_every_alert_fires_for_its_trouble_and_not_without():
    cases = Path(__file__).with_name("alerts_test.yaml")
    done = subprocess.run(["promtool", "test", "rules", cases], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert yaml.safe_load(cases.read_text())["tests"][0]["promql_expr_test"][0]["exp_samples"][0]["value"] == len(RULES)
