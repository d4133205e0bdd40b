"""Threads, forks, signals, imports, caches and compiler settings."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import sctopics as st
from tests.helpers import every_kernel, fresh_process
from tests.helpers.simulated import fit_in_place, simulate_mixtures

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, signals and rlimits")


def run_python(*arguments, expected_status=0, **variables):
    """Run Python in a new process, with these environment variables."""
    process = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert process.returncode == expected_status, process.stderr[-3000:]
    return process


@pytest.fixture(scope="module")
def native_results():
    return every_kernel.run_all_kernels()


@pytest.fixture(scope="module")
def report(native_results):
    """The results of a subprocess, started after this process has compiled the kernels."""
    fit_id = fresh_process.compute_fit_id()
    return json.loads(run_python("-m", "tests.helpers.fresh_process").stdout) | {
        "parent_fit_id": fit_id
    }


def test_import_loads_no_heavy_dependency(report):
    assert "sctopics.pl" in report["list_imported_modules"]
    heavy_modules = {"scanpy", "matplotlib.pyplot", "plotly", "seaborn", "statsmodels", "decoupler"}
    assert not heavy_modules.intersection(report["list_imported_modules"])


def test_second_process_uses_the_kernel_cache_and_reproduces_the_fit(report):
    assert "compiling" not in report["capture_kernel_log"]
    assert report["compute_fit_id"] == report["parent_fit_id"]


@linux_only
def test_forked_process_reproduces_the_fit(report):
    assert report["fit_after_fork"] == report["parent_fit_id"]


@linux_only
def test_sigint_stops_the_fit_and_preserves_the_previous_fit(report):
    assert report["interrupt_fit"] == {
        "unchanged": True,
        "threads": [],
        "next fit": report["compute_fit_id"],
    }


@linux_only
def test_size_limits_raise_before_large_allocations(report):
    for expected, message in report["collect_limit_errors"]:
        assert expected in message


def test_concurrent_fits_match_sequential_fits():
    def run_analysis(seed):
        adata = fit_in_place(simulate_mixtures(600, 300, seed=seed), n_jobs=2)
        st.tl.differential_expression(adata, n_draws=64, n_jobs=2)
        return adata.uns["topics"]["id"], st.get.differential_expression(adata)["z"].tolist()

    expected = [run_analysis(seed) for seed in range(4)]
    libraries = threadpool_info()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run_analysis, range(4))) == expected
    assert threadpool_info() == libraries


def test_disabled_jit_allows_import_and_raises_on_fit(tmp_path):
    simulate_mixtures(20, 10).write_h5ad(path := tmp_path / "cells.h5ad")
    process = run_python(
        "-m", "sctopics", path, "-o", tmp_path, expected_status=1, NUMBA_DISABLE_JIT=1
    )
    assert process.stderr.startswith("Error: NUMBA_DISABLE_JIT is set")


@pytest.mark.skipif("SCTOPICS_RECOMPILE" not in os.environ, reason="set SCTOPICS_RECOMPILE=1")
@pytest.mark.parametrize(
    "processor",
    [{}, {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}],
    ids=["native", "generic"],
)
def test_kernels_stay_in_bounds_and_agree_across_processors(native_results, processor, tmp_path):
    path = tmp_path / "results.npz"
    imports = "import numpy; from tests.helpers import every_kernel"
    code = f"{imports}; numpy.savez({str(path)!r}, **every_kernel.run_all_kernels())"
    run_python("-c", code, NUMBA_BOUNDSCHECK=1, **processor)
    with np.load(path) as actual:
        for name, values in native_results.items():
            np.testing.assert_allclose(actual[name], values, rtol=1e-3, atol=1e-3, err_msg=name)
