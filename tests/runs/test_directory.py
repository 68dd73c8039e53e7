import json
from dataclasses import dataclass

import pytest

from omegabuffer.runs.directory import RunDirectory
from omegabuffer.runs.reader import read_run_directory
from omegabuffer.runs.settings import define_setting


@dataclass
class Settings:
    seeds: tuple[int, ...] = define_setting((0, 1), "")
    added_later: int = define_setting(5, "")


def test_setting_missing_from_saved_file_takes_its_default(tmp_path):
    (tmp_path / "settings.json").write_text('{"seeds": [0, 1]}')
    assert RunDirectory(tmp_path, Settings()).saved_settings == {"seeds": [0, 1]}
    with pytest.raises(ValueError, match="added_later was 5, now 6"):
        RunDirectory(tmp_path, Settings(added_later=6))


def test_newer_format_version_is_rejected(tmp_path):
    (tmp_path / "settings.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(ValueError, match="format 99"):
        RunDirectory(tmp_path, Settings())


@pytest.mark.parametrize("version", ["saved_v1", "saved_v2"])
def test_saved_run_is_readable(shared, version):
    (run,) = read_run_directory(shared / version / "run_sac")
    assert (run.task[0], run.method[0], run.seed) == (("env", "switch"), ("replay", "omega"), 0)
    assert run.score == run.curves["return"].compute_second_half_mean()
