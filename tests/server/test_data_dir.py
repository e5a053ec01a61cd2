import os
import stat

import pytest

from bucketwheel.server.errors import StartupError
from bucketwheel.server.storage import claim


def test_the_folder_is_made_for_its_owner_only(tmp_path):
    folder = tmp_path / ("long" * 40) / "data"
    with claim(folder):
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_folder_has_one_holder_at_a_time(tmp_path):
    with claim(tmp_path), pytest.raises(StartupError, match="locked by another"), claim(tmp_path):
        pass
    with claim(tmp_path):
        pass


@pytest.mark.parametrize(("folder", "cause"), [("file", "is a file"), ("file/x", "Not a dir")])
def test_a_file_in_the_way_is_named(tmp_path, folder, cause):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=f"{cause}.*--data-dir"), claim(tmp_path / folder):
        pass


@pytest.mark.skipif(os.geteuid() == 0, reason="root can write anywhere")
def test_a_read_only_folder_is_refused(tmp_path):
    (tmp_path / "lock").touch()
    tmp_path.chmod(0o500)
    with pytest.raises(StartupError, match="not writable"), claim(tmp_path):
        pass


def test_an_error_of_the_holder_passes_through(tmp_path):
    with pytest.raises(BlockingIOError), claim(tmp_path):
        raise BlockingIOError
