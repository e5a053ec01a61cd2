import pytest

from bucketwheel.clients.admin import AdminClient


@pytest.fixture
def server_settings(tmp_path):
    return {"data_dir": tmp_path, "admin_port": 0}


@pytest.fixture
def admin(tmp_path):
    return AdminClient(tmp_path)
