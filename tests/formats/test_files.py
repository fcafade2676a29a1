import errno
import json
from pathlib import Path

import numpy as np
import pytest

from nvs.errors import NvsError
from nvs.formats.files import ReplaceError, read_json, write_json


def hold_open(monkeypatch, tries):
    """Refuse that many replacements, as Windows does while another program has the file open."""
    replace, refusals = Path.replace, iter(range(tries))

    def windows_replace(source, target):
        if next(refusals, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", windows_replace)
    monkeypatch.setattr("time.sleep", lambda seconds: None)


def test_a_brief_reader_is_waited_for(tmp_path, monkeypatch):
    write_json(tmp_path / "a.json", "old")
    hold_open(monkeypatch, 3)
    write_json(tmp_path / "a.json", "new")
    assert [read_json(path) for path in tmp_path.iterdir()] == ["new"]


def test_a_lasting_reader_loses_no_finished_file(tmp_path, monkeypatch):
    write_json(tmp_path / "a.json", "old")
    hold_open(monkeypatch, 10**6)
    for number in (1, 2):
        with pytest.raises(ReplaceError, match=rf"kept as .*a\.new-{number}\.json"):
            write_json(tmp_path / "a.json", number)
    assert [read_json(path) for path in sorted(tmp_path.iterdir())] == ["old", 1, 2]


def test_numpy_values_are_written_as_plain_json(tmp_path):
    write_json(tmp_path / "a.json", [np.int64(3), np.float32(0.5), np.eye(1)])
    assert json.loads((tmp_path / "a.json").read_text()) == [3, 0.5, [[1]]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_is_read_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "a.json").write_text(json.dumps({"name": "café 写真"}, ensure_ascii=False), encoding)
    assert read_json(tmp_path / "a.json") == {"name": "café 写真"}


@pytest.mark.parametrize("opening", ["[", '{"a":'])
def test_deeply_nested_json_is_refused(tmp_path, opening):
    (tmp_path / "a.json").write_text(opening * 500_000)
    with pytest.raises(NvsError, match="nested too deeply"):
        read_json(tmp_path / "a.json")
