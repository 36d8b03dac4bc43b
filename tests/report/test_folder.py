"""parcheck moves and replaces its own files only."""

import shutil
from pathlib import Path

import pytest
from sample_results import audited, cell, everything, hostile, run_info

from parcheck import UsageError
from parcheck.report import store
from parcheck.report.folder import REPORTS
from parcheck.report.writer import RunWriter
from parcheck.results import Results

# How the first release's files begin and end.
TEST_COLUMNS = "nodeid,test,world,mesh,dtype,device,backend,seed,"
FIRST_RELEASE = {
    "index.html": (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta name="generator" content="parcheck 0.1.0">\n</html>'
    ),
    "summary.md": "## ⚠️ parcheck: Nothing ran\n\nno tests\n\n<sub>Seed: 0</sub>\n",
    "matrix.csv": f"\ufeff{TEST_COLUMNS}status,cause,seconds\n",
    "comparisons.csv": f"{TEST_COLUMNS}check,step,name,kind,shape\n",
    "audit.csv": f"{TEST_COLUMNS}fault,collective,phase,line,outcome,sampled,possible\n",
    "results.json": (Path(__file__).parent / "format-1.json").read_text(),
}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("name", [*REPORTS, "previous/summary.md", "previous"])
@pytest.mark.parametrize("text", ["", "my notes on parcheck"])
def test_a_users_file_stops_the_run_before_anything_is_touched(stored, name, text):
    out = stored(everything())
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text(text)
    before = contents(out)
    with pytest.raises(UsageError, match=f"did not write .*{name}, .*--out"):
        RunWriter(out, run_info())
    assert contents(out) == before


def test_so_do_links_and_folders(stored):
    out = stored(everything())
    (out / "index.html").rename(out / "kept.html")
    (out / "index.html").symlink_to("kept.html")
    (out / "matrix.csv").unlink()
    (out / "matrix.csv").mkdir()
    with pytest.raises(UsageError, match=r"index\.html, .*matrix\.csv, and"):
        RunWriter(out, run_info())


@pytest.mark.parametrize("name", REPORTS)
@pytest.mark.parametrize("is_rendered_again", [False, True])
def test_an_edited_report_outlasts_any_number_of_runs(stored, command, name, is_rendered_again):
    out, edited = stored(everything()), []
    for note in (b"0123abX", b"0123abY"):
        text = (out / name).read_bytes()
        edited.append(text.replace(b"0123abc", note) if b"0123abc" in text else text + note)
        (out / name).write_bytes(edited[-1])
        if is_rendered_again:
            assert command("report", out)[0] == 0
        for _ in range(2):
            writer = RunWriter(out, run_info())
            writer.add(audited())
            writer.finish()
    assert [path.read_bytes() for path in sorted((out / "kept").iterdir())] == edited


def test_results_that_are_edited_during_the_run_are_kept(tmp_path, capsys):
    writer = RunWriter(tmp_path, run_info())
    edited = (tmp_path / "results.json").read_text().replace("0123abc", "my note")
    (tmp_path / "results.json").write_text(edited)
    writer.finish()
    assert (tmp_path / "kept/results-1.json").read_text() == edited
    assert "is kept as" in capsys.readouterr().err


def test_other_files_may_share_the_folder_with_any_number_of_runs(stored):
    out = stored(hostile())
    (out / "junit.xml").write_text("mine")
    for cells in ([], everything().cells, [cell("test_größe")]):
        writer = RunWriter(out, run_info())
        for one in cells:
            writer.add(one)
        writer.finish()
    assert (out / "junit.xml").read_text() == "mine" and not (out / "kept").exists()
    assert len(store.load(out / "previous").cells) == len(everything().cells)


def test_a_folder_of_the_first_release_is_reused(tmp_path):
    (tmp_path / "previous").mkdir()
    for name, text in FIRST_RELEASE.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
        shutil.copy(tmp_path / name, tmp_path / "previous")
    RunWriter(tmp_path, run_info()).finish()
    assert len(store.load(tmp_path / "previous").cells) == 16


def test_a_file_that_appears_during_the_run_is_kept_and_so_are_the_results(tmp_path):
    writer = RunWriter(tmp_path, run_info())
    writer.add(cell())
    (tmp_path / "summary.md").write_text("a test wrote this")
    with pytest.raises(UsageError, match=r"did not write .*summary\.md"):
        writer.finish()
    assert (tmp_path / "summary.md").read_text() == "a test wrote this"
    assert store.load(tmp_path).runs[0].state == "finished"


@pytest.mark.parametrize("words", [["reports"], ["other", "--out", "reports"]])
def test_the_report_command_is_as_careful(stored, command, words):
    out = stored(everything())
    stored(Results([run_info()]), "other")
    (out / "index.html").write_text("<!doctype html><title>My site</title>")
    before = contents(out)
    code, text = command("report", *words)
    assert (code, text.count("\n"), "did not write" in text) == (4, 1, True)
    assert contents(out) == before
