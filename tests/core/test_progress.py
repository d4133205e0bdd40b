"""Progress bars, log messages and the attribution of warnings."""

import logging
import threading

import pytest

import sctopics as st
from sctopics._core import progress
from tests.helpers.simulated import simulate_mixtures


@pytest.fixture
def no_delay(monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)


def test_short_run_prints_nothing_and_starts_no_thread(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 3600)
    threads = set(threading.enumerate())
    with progress.show_progress("Working"):
        progress.update_progress()
    assert capsys.readouterr().err == ""
    assert set(threading.enumerate()) <= threads


def test_update_progress_advances_the_innermost_bar(no_delay):
    progress.update_progress()
    with progress.show_progress("Outer"):
        outer_bar = progress._active_bar.get()
        with progress.show_progress("Inner"):
            inner_bar = progress._active_bar.get()
            progress.update_progress(3)
        progress.update_progress()
    assert (outer_bar.n, inner_bar.n) == (1, 3)


@pytest.mark.parametrize(("level", "is_shown"), [(None, True), ("WARNING", False)])
def test_log_level_controls_messages_and_bars(
    no_delay, monkeypatch, capsys, caplog, level, is_shown
):
    if level:
        caplog.set_level(level, "sctopics")
    with progress.show_progress("Working"):
        progress.update_progress()
    assert ("Working" in capsys.readouterr().err) == is_shown

    # pytest has configured logging, so the default handler stays silent.
    progress.logger.info("first")
    assert ("first" in caplog.text, capsys.readouterr().err) == (is_shown, "")
    with monkeypatch.context() as patch:
        patch.setattr(logging.getLogger(), "handlers", [])
        progress.logger.info("second")
    assert capsys.readouterr().err == "sctopics: second\n" * is_shown


def test_warning_is_attributed_to_the_calling_file():
    with pytest.warns(UserWarning, match="max_iter") as records:
        st.tl.fit_topics(simulate_mixtures(), 3, max_iter=1)
    assert {record.filename for record in records} == {__file__}
