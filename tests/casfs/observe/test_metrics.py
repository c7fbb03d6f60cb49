import subprocess

from prometheus_client.parser import text_string_to_metric_families

from casfs.observe.metrics import exposition
from tests.support.stats import AWKWARD_NAME, sample_stats


def test_promtool_accepts_the_metrics():
    done = subprocess.run(["promtool", "check", "metrics"], input=exposition(sample_stats()), capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_figures_and_names_arrive_unchanged():
    stats = sample_stats()
    stats.images[0].store = "/caf\udce9"
    families = text_string_to_metric_families(exposition(stats).decode())
    found = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert found["casfs_used_bytes_total", "waited"] == 125_000_000
    assert found["casfs_image_used_bytes_total", "a" * 64, "torch:latest", "cached", "/caf\\udce9"] == 10_000_000
    assert found["casfs_tier_misses_total", "memory"] == 700
    assert [found["casfs_read_duration_seconds_bucket", le, "store"] for le in ("0.001", "0.1", "+Inf")] == [37, 39, 40]
    assert found["casfs_cache_limit_bytes", "disk"] == stats.cache.limit
    assert found["casfs_prefetch_wasted_bytes_total",] == 4_000_000
    assert found["casfs_image_resident_bytes", "a" * 64, "torch:latest", "/caf\\udce9"] == 350_000_000
    assert found["casfs_image_size_bytes", "b" * 64, AWKWARD_NAME, "s3://images/casfs"] == 0
