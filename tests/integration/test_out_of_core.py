"""Fits of blocked, file-backed and subsampled counts match the fit in memory."""

import errno
import mmap
import os
import sys
import warnings
from types import SimpleNamespace

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import sctopics as st
from sctopics._core.fit import subsampling
from sctopics._core.matrix import block_cache, counts, reading
from sctopics._core.matrix.csr import slice_csr
from sctopics._core.solvers import iteration
from tests.helpers.simulated import (
    fit_in_place,
    get_stored_loglik,
    has_no_results,
    match_true_topics,
    sample_counts,
    simulate_gene_probabilities,
    simulate_mixtures,
)


@pytest.fixture
def small_blocks(monkeypatch):
    """Split even a tiny matrix into blocks, and keep none of them in memory."""
    monkeypatch.setattr(counts, "MAX_BLOCK_CELLS", 48)
    monkeypatch.setattr(counts, "MEMORY_BUDGET", 0)
    monkeypatch.setattr(reading, "_DENSE_CHUNK_SIZE", 4000)


def shrink_subsample(monkeypatch):
    for name, value in (
        ("MIN_SUBSAMPLE_NONZEROS", 1),
        ("_MIN_CELLS", 200),
        ("_CELLS_PER_TOPIC", 1),
    ):
        monkeypatch.setattr(subsampling, name, value)


def write_and_open(adata, directory, mode, layout="csr", **options):
    adata.X = {"csr": adata.X, "csc": adata.X.tocsc(), "dense": adata.X.toarray()}[layout]
    path = directory / ("counts.zarr" if mode == "zarr" else "counts.h5ad")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*[Zz]arr")
        adata.write_zarr(path) if mode == "zarr" else adata.write_h5ad(path, **options)
    if mode == "backed":
        return ad.read_h5ad(path, backed="r")
    pytest.importorskip("xarray")
    return ad.experimental.read_lazy(path)


@pytest.mark.parametrize("batch_key", [None, "batch"])
@pytest.mark.parametrize("max_statistics", [2**26, 500])
def test_blocked_iterations_match_single_block_iterations(
    request, monkeypatch, max_statistics, batch_key
):
    adata = simulate_mixtures()
    adata.obs["batch"] = np.arange(200) // 70
    options = {"init": adata.obsm["true"] + 0.2, "max_iter": 4, "tol": 0, "batch_key": batch_key}
    expected = fit_in_place(adata.copy(), **options)
    request.getfixturevalue("small_blocks")
    monkeypatch.setattr(iteration, "MAX_STATISTICS", max_statistics)
    np.testing.assert_allclose(
        fit_in_place(adata, **options).obsm["topics"], expected.obsm["topics"], atol=1e-4
    )


@pytest.mark.parametrize("layout", ["csr", "csc", "dense"])
@pytest.mark.parametrize(
    ("mode", "options"),
    [("backed", {}), ("backed", {"compression": "gzip"}), ("lazy", {}), ("zarr", {})],
)
def test_file_backed_fit_is_bit_identical_and_read_only(
    small_blocks, tmp_path, mode, options, layout
):
    def read_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    mask = np.arange(120) != 3
    expected = fit_in_place(simulate_mixtures(), mask_var=mask)
    adata = write_and_open(simulate_mixtures(), tmp_path, mode, layout, **options)
    before = read_files()
    assert st.pp.check_counts(adata).total == expected.X.sum()
    fit_in_place(adata, mask_var=mask)
    np.testing.assert_array_equal(adata.obsm["topics"], expected.obsm["topics"])
    np.testing.assert_array_equal(st.get.loglik(adata), st.get.loglik(expected))
    pd.testing.assert_frame_equal(st.get.top_genes(adata), st.get.top_genes(expected))
    assert read_files() == before


def test_lazy_fit_can_be_replaced_by_a_fit_with_fewer_fields(tmp_path):
    adata = write_and_open(simulate_mixtures(), tmp_path, "lazy")
    st.tl.fit_lda(adata, 3)
    assert "topics_eta" in adata.var.columns
    assert "topics_eta" not in fit_in_place(adata).var.columns


def test_invalid_value_in_the_last_block_is_reported(small_blocks, tmp_path):
    adata = simulate_mixtures()
    adata.X.data[-1] = np.nan
    with pytest.raises(ValueError, match=r"NaN .*cell '199'"):
        fit_in_place(write_and_open(adata, tmp_path, "backed"))


@pytest.mark.parametrize("mode", ["backed", "lazy", "zarr"])
def test_truncated_file_raises(tmp_path, mode):
    adata = write_and_open(simulate_mixtures(2000), tmp_path, mode)
    files = (tmp_path / "counts.zarr" / "X" / "data" if mode == "zarr" else tmp_path).rglob("*")
    largest_file = max(
        (path for path in files if path.is_file()), key=lambda path: path.stat().st_size
    )
    os.truncate(largest_file, largest_file.stat().st_size // 2)
    with pytest.raises(OSError, match="truncated or damaged"):
        fit_in_place(adata)
    assert "topics" not in adata.uns


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_full_disk_error_suggests_tmpdir(small_blocks, tmp_path, monkeypatch):
    adata = write_and_open(simulate_mixtures(), tmp_path, "backed")
    monkeypatch.setattr(block_cache.tempfile, "TemporaryFile", lambda: open("/dev/full", "wb"))  # noqa: PTH123, SIM115
    with pytest.raises(OSError, match="set TMPDIR") as error_info:
        fit_in_place(adata)
    assert error_info.value.errno == errno.ENOSPC
    assert has_no_results(adata)


def create_random_csr(seed):
    matrix = sparse.random_array((6, 5), density=0.5, format="csr", rng=seed, dtype=np.float32)
    return matrix.toarray(), slice_csr(matrix, 0, 6)


def test_spilled_blocks_do_not_overlap_if_mmap_resets_the_file_position(monkeypatch):
    def mmap_as_on_windows(descriptor, *arguments, real_mmap=mmap.mmap, **options):
        os.lseek(descriptor, 0, os.SEEK_SET)
        return real_mmap(descriptor, *arguments, **options)

    monkeypatch.setattr(mmap, "mmap", mmap_as_on_windows)
    cache, stored = block_cache.BlockCache(0), []
    for dense, rows in map(create_random_csr, range(4)):
        stored.append((dense, cache.store_block(rows)))
        for expected, load in stored:
            np.testing.assert_array_equal(load().to_scipy(5).toarray(), expected)


def test_column_blocks_may_outnumber_the_file_descriptor_limit():
    resource = pytest.importorskip("resource")
    dense, rows = zip(*map(create_random_csr, range(300)), strict=True)
    loaders = list(map(block_cache.BlockCache(0).store_block, rows))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        actual = reading.load_row_range(loaders, list(range(0, 1500, 5)), 1, 6)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    np.testing.assert_array_equal(actual.to_scipy(1500).toarray(), np.hstack(dense)[1:])


def test_index_pointers_may_exceed_int32():
    class VirtualArray:
        def __getitem__(self, index):
            return np.arange(index.start, index.stop) % 7

    nnz_per_row = 1000
    indptr = np.arange(3_000_001, dtype=np.int64) * nnz_per_row
    bounds = reading.compute_chunk_bounds(indptr, 2**23)
    assert bounds[-1] == 3_000_000
    assert np.diff(indptr[bounds]).max() < 2**23 + nnz_per_row
    matrix = SimpleNamespace(indptr=indptr, indices=VirtualArray(), data=VirtualArray())
    rows = slice_csr(matrix, 2_999_998, 3_000_000)
    assert rows.indptr.tolist() == [0, nnz_per_row, 2 * nnz_per_row]
    assert rows.indices[:2].tolist() == [2_999_998_000 % 7, 2_999_998_001 % 7]


@pytest.mark.parametrize(
    ("seed", "options"), [(0, {}), (1, {}), (2, {"n_init": 3}), (3, {"batch_key": "batch"})]
)
def test_subsampled_fit_recovers_a_rare_program(monkeypatch, seed, options):
    rng = np.random.default_rng(seed)
    truth = np.c_[rng.dirichlet(np.full(4, 0.3), 10_000), np.zeros(10_000)]
    truth[::500] = 0.2 * truth[::500] + [0, 0, 0, 0, 0.8]
    genes = simulate_gene_probabilities(200, 5, rng)
    genes[:, 4] = rng.permutation(genes[:, 4])
    adata = sample_counts(800 * truth @ genes.T, rng)
    adata.obs["batch"] = np.arange(10_000) // 3400
    full_loglik = get_stored_loglik(fit_in_place(adata, 5, estimator="mle", **options))
    # A uniform sample of 200 cells usually contains none of the 20 rare cells.
    shrink_subsample(monkeypatch)
    for estimator in ("robust", "mle"):
        fit_in_place(adata, 5, estimator=estimator, **options)
        assert match_true_topics(truth, adata.obsm["topics"])[1].min() > 0.95
    # The robust gene weights come from the subsample, so only the MLE is compared.
    assert get_stored_loglik(adata) == pytest.approx(full_loglik, rel=1e-5)


def test_subsampled_fit_recovers_a_single_gene_topic(monkeypatch):
    adata, rng = simulate_mixtures(4000, 100, 4), np.random.default_rng(0)
    adata.X = adata.X.toarray()
    adata.X[:, 0] = rng.poisson(rng.gamma(0.5, 20, 4000))
    full_loglik = get_stored_loglik(fit_in_place(adata, 5, estimator="mle"))
    shrink_subsample(monkeypatch)
    for estimator in ("robust", "mle"):
        assert fit_in_place(adata, 5, estimator=estimator).varm["topics"].iloc[0].max() > 0.1
    assert get_stored_loglik(adata) == pytest.approx(full_loglik, rel=1e-5)
