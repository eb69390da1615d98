"""From a benchmark's figures to the docs, on made-up samples."""

import sys

import pytest

from benchmarks import harness
from benchmarks.harness import Report, geometric_mean
from benchmarks.publish import publish

PAGE = "a\n<!-- example -->\nold\n<!-- /example -->\nb\n<!-- other -->\nkept\n<!-- /other -->\n"
README = "<!-- headline -->\nkept\n<!-- /headline -->\n<!-- pufferlib -->\n<!-- /pufferlib -->\n"


@pytest.fixture
def published(tmp_path, monkeypatch):
    """Publishes what has been saved, and returns the page and the README."""
    monkeypatch.setattr(sys, "argv", ["benchmark"])
    monkeypatch.setattr(harness, "ROOT", tmp_path)
    monkeypatch.setattr(harness, "RESULTS", tmp_path / "results")
    monkeypatch.setattr(harness, "hardware", lambda: "2 cores of Z80, AVX2, 1 GiB")
    page, readme = tmp_path / "docs" / "performance.md", tmp_path / "README.md"
    page.parent.mkdir()
    page.write_text(PAGE)
    readme.write_text(README)

    def run():
        publish(tmp_path / "results", tmp_path)
        return page.read_text(), readme.read_text()

    return run


def test_a_table_has_the_best_peer_and_shows_where_it_wins(published, capsys):
    report = Report("example")
    report.record("Stepping", "envserver", 9e6, 8e6, 12e6, unit="steps/s")
    report.record("Stepping", "envserver, slower", 7e6, unit="steps/s")
    report.record("Stepping", "Peer, async", 2e6, 3e6, 4e6, unit="steps/s")
    report.record("Stepping", "Other", 1e6, unit="steps/s")
    report.record("Stepping", "on the wire", 5e9, unit="bytes")
    report.row(target=2)
    report.row("Slower", ours="envserver, slower", peers=())
    for name, seconds in (("envserver", 4), ("Peer", 3), ("Other", 2)):
        report.record("Opening", name, seconds, unit="s")
    report.row(target=1)
    assert not report.finish()
    part = Report("example", "part")
    part.record("Only a part", "envserver", 1, unit="s")
    part.row()
    part.finish()

    table = """`python -m benchmarks.example`, on 2 cores of Z80 with AVX2:

| Case | envserver | Against | Ratio |
|---|---|---|---|
| Stepping | 9M (8M-12M) | Peer, 3M (2M-4M) | 3x |
| Slower | 7M |  |  |
| Opening | 4 s | Other, 2 s | **0.50x** |"""
    assert published() == published() == (PAGE.replace("old", table), README)
    assert "Other is ahead, so the page should say why: Opening" in capsys.readouterr().out


def test_the_headline_has_each_mean_and_its_lowest_member(published, tmp_path):
    for benchmark in ("atari", "mujoco_tasks"):
        report, rows = Report(benchmark), []
        for name, samples in (("Fast", (16, 25, 9)), ("Slow", (1, 4, 9))):
            report.record(name, "envserver", *samples, unit="steps/s")
            report.record(name, "Peer", 2, 2, 2, unit="steps/s")
            rows.append(report.versus())
        report.publish(geometric_mean("Mean", rows), headline=benchmark)
        for row in rows:
            report.publish(row, headline=row.case)
        report.finish()
    line = "- **atari: 4x** Peer, at 8 (3-15) steps a second."
    assert f"{line} The lowest measured is Slow, at 2x.\n" in published()[1]
    assert (tmp_path / "docs" / "images" / "headline.png").stat().st_size


def test_the_readme_has_the_hosted_pufferlib_ratio_for_each_count_of_cores(published):
    report = Report("pufferlib_hosted")
    for cores, ours in (("1 core", 9), ("2 cores", 30)):
        report.record(cores, "envserver", ours, unit="steps/s")
        report.record(cores, "PufferLib", 10, unit="steps/s")
        report.publish(report.versus(), headline=cores)
        report.row()
    report.finish()
    assert "runs at 0.90x on 1 core and 3x on 2 cores, against" in published()[1]


def test_a_run_that_fails_keeps_its_figures_and_the_last_whole_run(published, tmp_path):
    whole, failed = Report("example"), Report("example")
    whole.record("Whole", "envserver", 1, unit="s")
    whole.row()
    whole.finish()
    failed.record("Failed", "envserver", 2, unit="s")
    failed.row()
    assert "| Whole | 1 s |" in published()[0]
    publish(tmp_path / "results" / "unfinished", tmp_path)
    assert "| Failed | 2 s |" in (tmp_path / "docs" / "performance.md").read_text()


def test_with_no_results_it_says_what_to_do(published):
    with pytest.raises(SystemExit, match="run a benchmark first"):
        published()
