"""Problems that `pp.check_counts` reports and that every fit raises."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy import sparse

import sctopics as st
from tests.helpers.simulated import fit_in_place, get_stored_loglik, simulate_mixtures


def create_value_setter(value):
    def corrupt_counts(adata):
        adata.X = adata.X.toarray()
        adata.X[7, 11] = value

    return corrupt_counts


def log_normalise(adata):
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)


def scale_genes(adata):
    adata.X = sc.pp.scale(adata.X.toarray())


@pytest.mark.parametrize(
    ("corrupt_counts", "cause"),
    [
        (log_normalise, "log-normalised"),
        (sc.pp.log1p, "log-normalised"),
        (sc.pp.normalize_total, "normalised to equal totals"),
        (scale_genes, "scaled"),
        (create_value_setter(np.nan), "NaN .*cell '7', gene '11'"),
        (create_value_setter(np.inf), "infinite"),
        (create_value_setter(-1), "negative"),
        (create_value_setter(1e20), "above the limit"),
    ],
)
@pytest.mark.parametrize("allow_fractional", [False, True])
def test_invalid_counts_error_suggests_count_source(corrupt_counts, cause, allow_fractional):
    adata = simulate_mixtures()
    adata.layers["counts"] = adata.X.copy()
    corrupt_counts(adata)
    report = st.pp.check_counts(adata, allow_fractional=allow_fractional)
    assert not report.ok
    with pytest.raises(ValueError, match=f"{cause}.*layer='counts'") as error:
        fit_in_place(adata, allow_fractional=allow_fractional)
    assert str(error.value) in repr(report)
    assert st.pp.check_counts(adata, layer="counts").ok


def test_error_suggests_use_raw():
    adata = simulate_mixtures()
    adata.raw = adata.copy()
    log_normalise(adata)
    assert "use_raw=True" in st.pp.check_counts(adata).problem


def test_fractional_counts_require_allow_fractional():
    adata = simulate_mixtures()
    adata.X.data *= np.random.default_rng(0).uniform(0.8, 1, adata.X.nnz)
    with pytest.raises(ValueError, match="allow_fractional=True"):
        fit_in_place(adata)
    fit_in_place(adata, allow_fractional=True)
    assert st.get.loglik(adata).sum() == pytest.approx(get_stored_loglik(adata))


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (5, 5)])
def test_empty_matrix_raises(shape):
    with pytest.raises(ValueError, match=r"empty|False for every gene"):
        fit_in_place(ad.AnnData(sparse.csr_matrix(shape)), 2)


def test_out_of_range_indices_are_reported():
    for matrix in (simulate_mixtures().X, simulate_mixtures().X.tocsc()):
        matrix.indices[-1] = 10**6
        assert "damaged" in st.pp.check_counts(ad.AnnData(matrix)).problem


def test_report_has_totals_and_names_of_empty_cells_and_genes():
    report = st.pp.check_counts(ad.AnnData(np.array([[0, 2, 1], [0, 0, 0], [0, 4, 0]])))
    assert (report.n_nonzero, report.total) == (3, 7)
    assert (report.empty_cells, report.empty_genes) == (("1",), ("0",))
    assert "pp.filter_empty" in repr(report)


def make_non_canonical(matrix):
    """Shuffle each row's entries, split each into two duplicates, and add stored zeros."""
    coo, rng = matrix.tocoo(), np.random.default_rng(0)
    data = np.concatenate([coo.data // 2, coo.data - coo.data // 2, 0 * coo.data])
    rows, columns = np.tile(coo.row, 3), np.tile(coo.col, 3)
    order = np.lexsort((rng.random(len(rows)), rows))
    return sparse.csr_matrix((data[order], columns[order], 3 * matrix.indptr), matrix.shape)


def widen_indices(matrix):
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    return matrix


def make_read_only(matrix):
    for array in (matrix.data, matrix.indices, matrix.indptr):
        array.flags.writeable = False
    return matrix


LAYOUTS = {
    "csc": sparse.csc_matrix,
    "csr_array": sparse.csr_array,
    "dense": lambda matrix: matrix.toarray(),
    "fortran": lambda matrix: matrix.toarray(order="F").astype(np.float16),
    "strided": lambda matrix: np.repeat(matrix.toarray(), 2, axis=1)[:, ::2],
    "uint16": lambda matrix: matrix.astype(np.uint16),
    "int64": lambda matrix: matrix.astype(np.int64),
    "float64": lambda matrix: matrix.astype(np.float64),
    "non_canonical": make_non_canonical,
    "non_canonical_csc": lambda matrix: make_non_canonical(matrix.T.tocsr()).T,
    "int64_indices": widen_indices,
    "read_only": make_read_only,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_identical_fit_and_is_not_modified(layout):
    expected = fit_in_place(simulate_mixtures())
    matrix = LAYOUTS[layout](simulate_mixtures().X)
    arrays = [matrix.data, matrix.indices] if sparse.issparse(matrix) else [matrix]
    before = [array.copy() for array in arrays]
    adata = fit_in_place(ad.AnnData(matrix))
    pd.testing.assert_frame_equal(adata.obsm["topics"], expected.obsm["topics"], check_exact=True)
    np.testing.assert_equal(arrays, before)
    assert adata.X is matrix


def test_duplicate_names_do_not_change_the_fit():
    expected, adata = fit_in_place(simulate_mixtures()), simulate_mixtures()
    adata.obs_names, adata.var_names = ["cell"] * 200, ["gene"] * 120
    assert st.get.loglik(fit_in_place(adata)).sum() == pytest.approx(
        get_stored_loglik(expected), rel=1e-12
    )
