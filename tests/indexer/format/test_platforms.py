import os
import types

import pytest

from cache_tiers.errors import NotFound
from cache_tiers.stores.opener import open_store
from indexer.format import names, platforms
from indexer.format.platforms import ANY, at_most, choose, normalise, this_platform
from tests.indexer.sources.reading import describe
from tests.indexer.sources.test_saved import INDEX
from tests.support.layers import file, layer, write_blob, write_manifest, write_tag

NEHALEM = "x86_64", "flags\t\t: fpu sse2 cx16 lahf_lm pni popcnt sse4_1 sse4_2 ssse3"
SANDY_BRIDGE = "x86_64", NEHALEM[1] + " avx xsave"
HASWELL = "x86_64", SANDY_BRIDGE[1] + " abm avx2 bmi1 bmi2 f16c fma movbe"
SKYLAKE = "x86_64", HASWELL[1] + " avx512bw avx512cd avx512dq avx512f avx512vl"
QEMU = "x86_64", "flags\t\t: fpu sse2 cx16 lahf_lm pni"
NEOVERSE_N1 = "aarch64", "Features\t: fp asimd crc32 atomics asimdrdm lrcpc dcpop"
NEOVERSE_V2 = "aarch64", NEOVERSE_N1[1] + " jscvt fcma uscat ilrcpc flagm sb sve2 flagm2 frint"


@pytest.fixture
def become(tmp_path, monkeypatch):
    def become(machine, flags):
        (tmp_path / "cpuinfo").write_text(f"processor\t: 0\n{flags}\n")
        monkeypatch.setattr(platforms, "_CPU_INFO", tmp_path / "cpuinfo")
        monkeypatch.setattr(os, "uname", lambda: types.SimpleNamespace(machine=machine))

    return become


def linux(text):
    return [f"linux/{name}" for name in text.split()]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("x86_64", "linux/amd64"),
        ("Linux/AArch64", "linux/arm64"),
        ("linux/arm64/v8", "linux/arm64"),
        ("linux/arm/v6", "linux/arm/v6"),
        ("linux/amd64/", "linux/amd64"),
        (ANY, ANY),
    ],
)
def test_one_spelling(given, expected):
    assert normalise(given) == expected


def test_choose():
    assert choose("arm64", ["linux/amd64", ANY, "linux/arm64/v8"]) == "linux/arm64/v8"
    assert choose("arm64", ["linux/amd64", ANY]) == ANY
    assert choose("linux/amd64/v3", ["linux/amd64", "linux/amd64/v2"]) == "linux/amd64/v2"
    assert choose("armv7l", ["linux/arm/v5", "linux/arm/v6", "linux/arm64"]) == "linux/arm/v6"
    assert at_most("amd64", ["linux/amd64/v4", "windows/amd64"]) is None
    assert choose("linux/arm64/v9.1", linux("arm64 arm64/v8.7 arm64/v8.6 arm64/v9.2")) == "linux/arm64/v8.6"
    assert choose("linux/arm/v7", linux("arm/6 arm/7")) == "linux/arm/7"


@pytest.mark.parametrize(
    ("machine", "offered", "chosen"),
    [
        (NEHALEM, "amd64/v2 amd64/v3 arm64", "amd64/v2"),
        (SANDY_BRIDGE, "amd64/v3 amd64/v2", "amd64/v2"),
        (HASWELL, "amd64/v2 amd64/v3 amd64/v4", "amd64/v3"),
        (SKYLAKE, "amd64/v2 amd64/v3 amd64/v4", "amd64/v4"),
        (SKYLAKE, "amd64/v4 amd64", "amd64"),
        (QEMU, "amd64/v2", ""),
        (QEMU, "amd64/v2 386", "386"),
        (NEHALEM, "386 amd64/v2", "amd64/v2"),
        (NEOVERSE_N1, "arm64/v8.1 arm64/v8.2 arm64/v8.3 arm64/v9", "arm64/v8.2"),
        (NEOVERSE_N1, "arm64/v8.2 arm64/v8.0", "arm64/v8.0"),
        (NEOVERSE_N1, "arm64/v9 arm/v6 arm", "arm"),
        (NEOVERSE_V2, "arm64/v8.4 arm64/v9 arm64/v9.1", "arm64/v9"),
        (("armv8l", ""), "arm/v6 arm arm64", "arm"),
        (("armv6l", ""), "arm/v5 arm", "arm/v5"),
        (("s390x", ""), "amd64", ""),
    ],
)
def test_a_node_takes_the_baseline_or_else_the_best_that_it_runs(become, machine, offered, chosen):
    become(*machine)
    assert choose(this_platform(), linux(offered)) == next(iter(linux(chosen)), None)


def write_variants(layout, offered):
    manifests = []
    for name in offered.split():
        platform = dict(zip(("os", "architecture", "variant"), f"linux/{name}".split("/"), strict=False))
        manifests.append(write_manifest(layout, layer(file("for", name))) | {"platform": platform})
    return write_tag(layout, "v", write_blob(layout, INDEX, {"schemaVersion": 2, "manifests": manifests}))


@pytest.mark.parametrize(
    ("offered", "indexed"),
    [("amd64/v3 amd64/v2 amd64", "amd64"), ("arm64 amd64/v2 amd64/v3 amd64/v4 386", "amd64/v3 amd64/v2")],
)
def test_a_new_machine_indexes_for_older_nodes_too(become, tmp_path, offered, indexed):
    become(*HASWELL)
    warnings = []
    assert describe(write_variants(tmp_path, offered), warn=warnings.append)[1] == linux(indexed)
    assert not warnings


def test_a_platform_that_is_asked_for_is_never_exceeded(become, tmp_path):
    become(*HASWELL)
    with pytest.raises(NotFound, match="one of linux/amd64/v2"):
        describe(write_variants(tmp_path, "amd64/v2"), platform="linux/amd64")


def test_each_node_resolves_a_name_for_its_processor(become, tmp_path):
    store, ref = open_store(str(tmp_path / "store")), names.parse_image("app")
    names.publish_name(store, ref, {"linux/amd64/v2": b"2" * 32, "linux/amd64/v3": b"3" * 32})
    for machine, digest in (NEHALEM, b"2" * 32), (SKYLAKE, b"3" * 32):
        become(*machine)
        assert names.resolve(store, ref) == digest
    become(*QEMU)
    with pytest.raises(NotFound, match="is indexed for linux/amd64/v2"):
        names.resolve(store, ref)
