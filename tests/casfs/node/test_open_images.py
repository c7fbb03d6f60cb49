"""Finding, holding and reading images, with no daemon and no mount."""

import pytest

from cache_tiers.digest import digest_of
from cache_tiers.disk.eviction import Need
from cache_tiers.errors import NotFound, Unavailable
from cache_tiers.tasks import together
from tests.support.in_process import FILES, loaded_node


@pytest.fixture
async def rig(tmp_path, nursery):
    return await loaded_node(tmp_path, nursery)


def file_id(image, name):
    return image.index.find_content(digest_of(FILES[name]))


async def test_an_image_is_loaded_once_and_open_until_its_last_hold_ends(rig):
    first, second = await together(rig.find, rig.find)
    assert first.handle.image is second.handle.image
    first.handle.release()
    with second.handle as image:
        assert list(rig.node.open_images.images.values()) == [image]
    assert not rig.node.open_images.images


async def test_only_an_open_images_files_are_kept_from_eviction(rig):
    digest = digest_of(FILES["small"])
    with (await rig.find()).handle:
        assert rig.node.retention.of_file(digest) is Need.KEPT
    assert rig.node.retention.of_file(digest) is Need.LOOSE


@pytest.mark.parametrize(
    ("offset", "length"), [(0, 1), (4095, 2), (1 << 20, 700_000), ((3 << 20) - 5, 99), (4 << 20, 9)]
)
async def test_a_read_gives_the_files_bytes(rig, offset, length):
    with (await rig.find()).handle as image:
        assert await image.files.read(file_id(image, "large"), offset, length) == FILES["large"][offset:][:length]


async def test_a_moved_tag_gives_the_new_image_and_leaves_the_held_one_readable(rig):
    with (await rig.find()).handle as old:
        moved_to = rig.index(files={"other": b"other"})
        with (await rig.find()).handle as new:
            assert new.index.digest == moved_to != old.index.digest
        assert await old.files.read(file_id(old, "small"), 0, 30_000) == FILES["small"]


async def test_without_the_store_a_known_name_opens_with_a_warning_and_a_miss_says_why(rig):
    (await rig.find()).handle.release()
    with rig.store_away(), (found := await rig.find()).handle as image:
        assert "could not be checked" in found.warnings[0]
        with pytest.raises(Unavailable, match="gave up on the store"):
            await image.files.read(file_id(image, "large"), 1 << 20, 10)
        assert "failed on this node" in next(iter(image.timeline.warnings))


async def test_an_unknown_name_leaves_nothing_open(rig):
    with pytest.raises(NotFound, match="absent"):
        await rig.find("absent")
    assert not rig.node.open_images.images
