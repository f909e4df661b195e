"""Log lines cannot be forged, and log files are bounded."""

import json
import logging
import os
import time

import pytest

from sunglint.serve._definition.settings import LoggingConfig
from sunglint.serve._telemetry import log_file, logs
from sunglint.serve._telemetry.log_lines import JsonLines, TextLines

SOURCE = {"component_name": "app_D", "component_id": "1"}


@pytest.mark.parametrize("odd", ["\n", "\r", "\r\n", "\x1b[1G", "\x85", "\u2028", "\udcff", '"}\n'])
def test_no_text_can_start_a_line(odd):
    text = f"x{odd}ERROR forged"
    record = logging.makeLogRecord({"msg": text, "levelname": "INFO", "score": float("nan")})
    access = (0.0, 0.0015, text, "/", text, text, 200)

    lines = TextLines(SOURCE, ["msg"])
    for line in [lines.record(record, text, "/"), *lines.accesses([access], 0)]:
        first, *rest = line.encode().decode().splitlines()
        assert first.isprintable()
        assert first.split(" ")[7] in ("--", f"msg={first.split(' ')[5]}")
        assert all(each.startswith("    ") for each in rest)

    lines = JsonLines(SOURCE, [])
    for line in [lines.record(record, text, "/"), *lines.accesses([access], 0)]:
        assert line.isprintable()
        assert json.loads(line, parse_constant=pytest.fail)["request_id"] == text


def test_a_file_rotates_and_old_ones_go_only_from_the_default_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(log_file, "FILE_BYTES", 100)
    monkeypatch.setattr(log_file, "FOLDER_BYTES", 400)
    for is_ours in (False, True):
        (old := tmp_path / "old.log").write_text("x" * 400)
        os.utime(old, (0, 0))
        file = log_file.LogFile(str(tmp_path / "new.log"), is_ours)
        for number in range(50):
            file.write(f"{number:39}")
        file.close()
        names = ["new.log", "new.log.1", "new.log.2", *([] if is_ours else ["old.log"])]
        assert sorted(os.listdir(tmp_path)) == names
        assert (tmp_path / "new.log").read_text().split() == ["48", "49"]


def test_a_file_that_was_moved_away_is_made_again(tmp_path):
    file = log_file.LogFile(str(path := tmp_path / "a.log"), is_ours=False)
    path.unlink()
    file.write("100% there")
    file.close()
    assert path.read_text() == "100% there\n"


def test_stderr_gets_ten_access_lines_a_second_and_every_error(
    tmp_path, monkeypatch, capsys, caplog
):
    caplog.set_level(logging.INFO, "ray.serve")
    log = logs.Log(LoggingConfig(logs_dir=tmp_path), "replica", "1")
    for second, count in ((1, 8), (1, 8), (1, 8), (2, 30)):
        monkeypatch.setattr(time, "monotonic", lambda second=second: second)
        log.write_accesses([(0.0, 0.0, "id", "/", "GET", "/", 200)] * count)
    for _ in range(30):
        log.handle(logging.makeLogRecord({"msg": "failed", "levelname": "ERROR"}))
    log.close()
    [file] = tmp_path.iterdir()
    shown = capsys.readouterr().err
    assert [shown.count(text) for text in ("GET", f"All are in {file}", "failed")] == [20, 1, 30]
    assert file.read_text().count("GET") == 54
