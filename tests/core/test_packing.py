import numpy as np
import pytest
from hypothesis import given, strategies
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from sctopics._core.backends.cpu.matmul import multiply_by_dense
from sctopics._core.matrix import counts as counts_module
from sctopics._core.matrix.csr import slice_csr
from sctopics._core.matrix.packing import SortedRows, pack_rows_and_columns


def convert_to_csr(dense):
    return slice_csr(sparse.csr_array(dense), 0, len(dense))


@strategies.composite
def draw_counts(draw):
    """Draw rows of uneven lengths, with counts that may or may not fit in a packed word."""
    rng = np.random.default_rng(draw(strategies.integers(0, 2**16)))
    shape = draw(strategies.integers(1, 70)), draw(strategies.integers(1, 130))
    dense = rng.poisson(rng.gamma(0.5, 2, (shape[0], 1)), shape).astype(np.float32)
    dense[0, -1] = draw(strategies.sampled_from([1, 0.5, 2**24 - 1, 2**25, 2**30, 2**31, 1e12]))
    return dense


@given(draw_counts())
def test_row_selection_round_trips_in_both_orientations(dense):
    for packed, expected in zip(
        pack_rows_and_columns(convert_to_csr(dense), dense.shape[1]), (dense, dense.T), strict=True
    ):
        mask = np.random.default_rng(0).random(len(expected)) < 0.7
        mask[packed.order[0]] = False
        rows = packed.select_rows(mask).rows
        assert_array_equal(rows.to_scipy(expected.shape[1]).toarray(), expected * mask[:, None])


@given(draw_counts(), strategies.integers(1, 40))
def test_packed_product_equals_dense_product(dense, width):
    for packed, expected in zip(
        pack_rows_and_columns(convert_to_csr(dense), dense.shape[1]), (dense, dense.T), strict=True
    ):
        operand = np.random.default_rng(0).random((expected.shape[1], width))
        assert_allclose(multiply_by_dense(packed, operand), expected @ operand, rtol=1e-5)


@given(draw_counts())
def test_packing_commutes_with_transposition(dense):
    layouts, transposed = (
        pack_rows_and_columns(convert_to_csr(dense), dense.shape[1]),
        pack_rows_and_columns(convert_to_csr(dense.T), len(dense)),
    )
    for actual, expected in zip(transposed, layouts[::-1], strict=True):
        for array, expected_array in zip(
            actual.kernel_arguments, expected.kernel_arguments, strict=True
        ):
            assert_array_equal(array, expected_array)


@pytest.mark.parametrize("lanes", [4, 8, 16, 32])
def test_block_packed_with_another_vector_width_is_read_correctly(lanes):
    dense = np.random.default_rng(0).poisson(0.5, (37, 50))
    rows, index_bits = convert_to_csr(dense), 6
    order, row_groups = rows.argsort_by_length(), []
    for start in range(0, len(order), lanes):
        # The layout as the module docstring of packing.py specifies it.
        row_indices = order[np.minimum(start + np.arange(lanes), len(order) - 1)]
        words = np.zeros((np.count_nonzero(dense[row_indices], axis=1).max(), lanes), np.int32)
        for lane, row in enumerate(dense[row_indices]):
            (columns,) = row.nonzero()
            words[: len(columns), lane] = columns | row[columns] << index_bits
        row_groups.append(words.ravel())
    offsets = np.cumsum([0, *map(len, row_groups)])
    packed = SortedRows(
        rows.from_arrays(rows.indptr, np.concatenate(row_groups), []),
        order,
        offsets,
        index_bits,
        lanes,
    )
    operand = np.random.default_rng(0).random((50, 3))
    assert_allclose(multiply_by_dense(packed, operand), dense @ operand, rtol=1e-5)
    assert_allclose(
        multiply_by_dense(packed.slice_rows(slice(5, 30)), operand),
        dense[5:30] @ operand,
        rtol=1e-5,
    )


def test_integer_counts_take_about_four_bytes_per_orientation():
    dense = np.random.default_rng(0).poisson(0.3, (800, 900)).astype(np.float32)
    for packed in pack_rows_and_columns(convert_to_csr(dense), 900):
        assert packed.rows.nbytes < 4.2 * np.count_nonzero(dense)


def test_empty_block_has_no_row_groups():
    for packed in pack_rows_and_columns(convert_to_csr(np.zeros((20, 30))), 30):
        assert packed.n_row_groups == 0
        assert not multiply_by_dense(packed, np.ones((50 - len(packed.rows.indptr) + 1, 2))).any()


@pytest.mark.parametrize("block_cells", [7, 1000])
def test_dense_submatrix_matches_numpy(monkeypatch, block_cells):
    monkeypatch.setattr(counts_module, "MAX_BLOCK_CELLS", block_cells)
    rng = np.random.default_rng(0)
    dense = rng.poisson(0.7, (40, 30))
    cells, genes = np.flatnonzero(np.arange(40) % 17 < 5), rng.permutation(30)[:11]
    actual = counts_module.build_counts(dense).take_dense(cells, genes)
    np.testing.assert_array_equal(actual, dense[np.ix_(cells, genes)])
