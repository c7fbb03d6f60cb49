import pytest

from tests.casfs.snapshotter.folders import FolderImages


@pytest.fixture
def images(tmp_path):
    return FolderImages(tmp_path / "images")
