import pytest

import nvs
from tests.cli.sources import snapshot


def test_a_users_project_or_folder_is_refused(trained_project, tmp_path):
    before = snapshot(tmp_path)
    for folder in (trained_project, tmp_path):
        with pytest.raises(nvs.NvsError, match="--project"):
            nvs.demo(project=folder)
    assert snapshot(tmp_path) == before
