import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sctopics as st
from tests.helpers.simulated import (
    fit_in_place,
    get_stored_loglik,
    has_no_results,
    simulate_mixtures,
)

KILLED_MID_FIT = """
import os, signal, sys
from tests.helpers.simulated import fit_in_place, simulate_mixtures
from sctopics._core.solvers.alternating import AlternatingSolver

run_iteration = AlternatingSolver.run_iteration
def run_iteration_or_exit(solver):
    if os.path.exists(sys.argv[1]) and len(solver.progress) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    run_iteration(solver)
AlternatingSolver.run_iteration = run_iteration_or_exit
options = dict(checkpoint=sys.argv[1], checkpoint_seconds=0, estimator=sys.argv[2], tol=1e-8)
fit_in_place(simulate_mixtures(), **options)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize("estimator", ["robust", "mle"])
def test_killed_fit_resumes_to_same_likelihood(tmp_path, estimator):
    path = tmp_path / "fit.checkpoint"
    command = [sys.executable, "-c", KILLED_MID_FIT, path, estimator]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    saved = np.load(path)["losses"]
    options = {"estimator": estimator, "tol": 1e-8}
    resumed, uninterrupted = (
        fit_in_place(simulate_mixtures(), checkpoint=path, **options),
        fit_in_place(simulate_mixtures(), **options),
    )
    assert len(saved) == 4
    assert get_stored_loglik(resumed) == pytest.approx(get_stored_loglik(uninterrupted), rel=1e-6)
    progress = resumed.uns["topics"]["progress"]
    assert progress["iteration"].tolist() == list(range(1, len(progress) + 1))
    losses = progress["deviance"] / 2 if estimator == "mle" else -progress["objective"]
    assert losses[:2].tolist() == saved[1:3].tolist()
    assert list(tmp_path.iterdir()) == [path]


def get_objective(adata):
    """What a robust fit maximises."""
    return adata.uns["topics"]["progress"]["objective"].iloc[-1]


def test_finished_fit_with_batches_resumes_with_stricter_stopping_rule(tmp_path):
    adata = simulate_mixtures()
    adata.obs["batch"] = np.arange(200) % 2
    options = {"batch_key": "batch", "checkpoint": str(tmp_path / "fit")}
    early = get_stored_loglik(fit_in_place(adata, max_iter=3, tol=0, **options))
    assert get_stored_loglik(fit_in_place(adata, max_iter=3, tol=0, **options)) == pytest.approx(
        early, rel=1e-7
    )
    uninterrupted = get_objective(fit_in_place(adata, batch_key="batch", tol=1e-8))
    assert get_objective(fit_in_place(adata, tol=1e-8, **options)) == pytest.approx(
        uninterrupted, rel=1e-6
    )


@pytest.mark.parametrize(
    ("fit_other", "field"),
    [
        (lambda path: fit_in_place(simulate_mixtures(seed=1), checkpoint=path), "data"),
        (lambda path: fit_in_place(simulate_mixtures()[::-1].copy(), checkpoint=path), "data"),
        (lambda path: fit_in_place(simulate_mixtures(), 4, checkpoint=path), "n_topics"),
        (lambda path: fit_in_place(simulate_mixtures(), rng=1, checkpoint=path), "rng"),
        (
            lambda path: st.tl.fit_poisson_nmf(
                simulate_mixtures(), 3, method="em", checkpoint=path
            ),
            ".*sweeps",
        ),
        (
            lambda path: fit_in_place(simulate_mixtures(), estimator="mle", checkpoint=path),
            "estimator",
        ),
    ],
)
def test_checkpoint_of_other_fit_is_rejected_and_unchanged(tmp_path, fit_other, field):
    fit_in_place(simulate_mixtures(), checkpoint=(path := tmp_path / "fit"))
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"with other {field}"):
        fit_other(path)
    assert path.read_bytes() == before


def test_other_files_are_never_overwritten(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("mine")
    with pytest.raises(ValueError, match="not a checkpoint"):
        fit_in_place(simulate_mixtures(), checkpoint=path)
    assert path.read_text() == "mine"
    with pytest.raises(ValueError, match="existing directory"):
        fit_in_place(simulate_mixtures(), checkpoint=tmp_path / "missing" / "fit")


def test_full_disk_leaves_last_checkpoint_intact(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    fit_in_place(simulate_mixtures(), max_iter=2, tol=0, checkpoint=(path := tmp_path / "fit"))
    before, adata = path.read_bytes(), simulate_mixtures()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*earlier checkpoint is intact"):
        fit_in_place(adata, checkpoint=path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])
    assert has_no_results(adata)
