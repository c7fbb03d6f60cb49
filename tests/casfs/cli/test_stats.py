import json
import signal
import subprocess

import requests
from rich.console import Console

from casfs.cli.stats_tables import render
from tests.support.stats import sample_stats
from tools.servers import accepts, free_port, wait_until


def test_the_table_rounds_down_and_prints_names_as_text():
    console = Console(width=200, record=True)
    console.print(render(sample_stats()))
    text = console.export_text()
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert rows[1:3] == ["all 1 GB 50.0% 37.5% 12.5%", "torch:latest 100 MB 10.0% 30.0% 60.0%"]
    assert "job:1 (ended) 4 MB 0.0% 25.0% 75.0%" in rows
    assert "disk 9,999 1 99.9% 1 GB" in rows
    assert "torch:latest 1 1.4 GB 350 MB (25.0%) 60 MB 1.25 s" in rows
    assert '[red]\\"\\n\\x1b[2J' in text


def test_without_a_daemon_none_is_started(node):
    assert "no daemon is running" in node.refused("stats")
    assert not node.cache.exists()


def test_the_command_and_the_port_show_a_real_daemons_reads(node, busybox):
    port = free_port()
    node("index", busybox, "app")
    node.start("daemon", "--listen", f"127.0.0.1:{port}")
    wait_until(lambda: accepts(port), "the port")
    assert requests.get(f"http://127.0.0.1:{port}/healthz", timeout=30).ok
    size = len((node.mount("app") / "bin/busybox").read_bytes())

    printed, served = node.json("stats"), requests.get(f"http://127.0.0.1:{port}/stats", timeout=30).json()
    assert printed.keys() == served.keys()
    assert sum(tier["hits"] for tier in served["tiers"].values()) > 0
    assert size <= printed["images"][0]["resident"] <= printed["images"][0]["size"]
    assert printed["images"][0]["name"] in node("stats").stdout
    metrics = requests.get(f"http://127.0.0.1:{port}/metrics", timeout=30).content
    subprocess.run(["promtool", "check", "metrics"], input=metrics, check=True)


def test_a_watch_outlasts_the_daemon(node, busybox):
    node("index", busybox, "app")
    node.mount("app")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    watch = node.start("stats", "--watch", "--json", "--interval=0.1", **pipes)
    first = json.loads(watch.stdout.readline())["daemon"]["pid"]
    node("shutdown", "--force")
    assert "waiting for it to come back" in watch.stderr.readline()
    node.mount("app")
    assert any(json.loads(line)["daemon"]["pid"] != first for line in watch.stdout)
    watch.send_signal(signal.SIGINT)
    assert "Traceback" not in watch.communicate()[1]
