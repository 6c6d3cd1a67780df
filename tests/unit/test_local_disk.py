"""The log's folder and files on a real disk."""

import stat

import pytest

from leveret.storage.disk import LocalDisk
from leveret.storage.errors import StorageError


def test_a_folder_has_one_user_at_a_time(tmp_path):
    first = LocalDisk(tmp_path / "data")
    with pytest.raises(StorageError, match="is locked by another Leveret"):
        LocalDisk(tmp_path / "data")
    first.close()
    LocalDisk(tmp_path / "data").close()


def test_a_new_folder_and_its_files_are_private(tmp_path):
    disk = LocalDisk(tmp_path / "a" / "b")
    disk.create("file").close()
    disk.close()
    assert stat.S_IMODE((tmp_path / "a/b").stat().st_mode) == 0o700
    assert stat.S_IMODE((tmp_path / "a/b/file").stat().st_mode) == 0o600


def test_a_real_file_takes_more_pieces_than_one_system_call_does(tmp_path):
    disk = LocalDisk(tmp_path)
    pieces = [b"%d," % n for n in range(3000)]
    file = disk.create("file")
    file.write(3, pieces)
    assert file.read(3, 1 << 20) == b"".join(pieces)
    file.close()
    disk.close()
