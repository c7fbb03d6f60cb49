"""Power loss and rot: what is damaged on the node is a miss, and is mended."""

import errno

from blake3 import blake3

from tests.casfs.daemon.nodes import MIB, SIZES, content, fails_with, kill
from tests.support.layers import file, layer, oci_image


def spoil(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0xFF
    with path.open("r+b") as target:
        target.write(data)


def whole_file(node, name):
    return node.cache / "data/files" / blake3(content(name)).hexdigest()


def reads_right(mount):
    return all((mount / name).read_bytes() == content(name) for name in SIZES)


def test_after_an_unclean_boot_no_half_written_file_is_served(node):
    node("warm", "app", "--all")
    kill(node.supervisor, node.server)
    for name in SIZES:
        whole_file(node, name).chmod(0o400)
    whole_file(node, "small").write_bytes(b"")
    whole_file(node, "medium").write_bytes(content("medium")[:MIB].ljust(SIZES["medium"], b"\0"))
    sound = whole_file(node, "big").stat().st_ino
    for segment in node.cached("segments")[::2]:
        segment.write_bytes(segment.read_bytes()[:1000])
    (node.cache / "data/partial/7").write_bytes(b"half")
    (node.cache / "format").write_bytes(bytes(14))
    (node.cache / "data/boot").write_text("another boot\n")
    assert reads_right(node.mount("app", "--mode", "kernel"))
    assert whole_file(node, "big").stat().st_ino == sound
    assert not (node.cache / "data/partial/7").exists()


def test_a_damaged_name_is_passed_over_and_the_others_are_known_without_the_store(node, proxy):
    node("warm", "b")
    [damaged] = node.cache.glob("data/documents/*.alias")
    node("warm", "a", "--all")
    node("shutdown")
    damaged.write_bytes(b"not a record" * 1000)
    proxy.down = True
    assert (node.mount("a") / "a").stat().st_size == 4_000_000
    assert "passed over a record" in node.log


def test_damaged_documents_and_segments_are_fetched_again(node):
    node("warm", "app", "--all")
    node("shutdown")
    for path in [*node.cached("documents"), *node.cached("segments")]:
        spoil(path)
    for path in node.cached("files"):
        path.unlink()
    assert reads_right(node.mount("app", "--mode", "kernel"))
    assert node.stats()["errors"]["damaged"]


def test_a_mount_whose_index_was_damaged_waits_for_the_store_and_holds_up_no_other(node, proxy):
    node("warm", "a", "--all")
    spared = set(node.cached("documents"))
    other, probe = node.probe(node.mount("a", "--mode", "fuse") / "a"), node.probe(node.mount("app") / "big")
    for path in set(node.cached("documents")) - spared:
        spoil(path)
    proxy.down = True
    kill(node.server)
    probe.ask("read", 9 * MIB)
    assert other.read("read", MIB) == "right"
    assert probe.is_waiting()
    proxy.down = False
    assert probe.answer() == "right"


def test_a_damaged_pack_fails_only_its_reads_until_it_is_repaired(make_node):
    node = make_node()
    source = oci_image(node.directory / "image", layer(file("medium", content("medium"))), compression=None)
    node("index", source, "app")
    (pack,) = (node.directory / "store/packs").glob("*/*")
    spoil(pack)
    mount = node.mount("app")
    with (mount / "medium").open("rb", buffering=0) as medium:
        fails_with(errno.EIO, medium.read)
        medium.seek(0)
        assert medium.read(100_000) == content("medium")[:100_000]
        node("index", "--repair", source, "app")
        assert medium.read() == content("medium")[100_000:]
    assert "casfs verify" in node.log
