"""Stored values stay with their cells, genes, batches and topics when names or order change."""

from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sctopics as st
from sctopics._store import read_fit
from tests.helpers.stored_fits import add_batches, simulate_fitted_adata, write_and_read

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
READERS = {
    ("obs", "topics"): lambda adata: st.get.topics_adata(adata).X,
    ("var", "topics"): lambda adata: read_fit(adata, "topics").gene_probabilities,
    ("obs", "topics_check"): lambda adata: st.get.check_model(adata).cells.to_numpy(),
    ("var", "topics_check"): lambda adata: st.get.check_model(adata).genes.to_numpy(),
}
ALIGNMENT_ERROR = "cannot be aligned|wrong positions"
for_each_table = pytest.mark.parametrize(("axis", "key"), READERS)
for_each_permutation = pytest.mark.parametrize(
    "permute",
    [
        lambda table: table.sort_values(table.columns[1]),
        lambda table: table.iloc[[1, 0, *range(2, len(table))]],
    ],
    ids=["sorted", "one_swap"],
)


@pytest.fixture(scope="module")
def checked_fit():
    adata = simulate_fitted_adata(eta=1)
    st.tl.check_model(adata)
    return adata


@pytest.fixture
def adata(checked_fit):
    return checked_fit.copy()


def permute_table(adata, axis, key, permute):
    tables = getattr(adata, f"{axis}m")
    tables[key] = permute(tables[key])


def slice_axis(adata, axis, rows):
    return adata[rows] if axis == "obs" else adata[:, rows]


@for_each_table
@for_each_permutation
def test_permuted_table_is_aligned_by_name(adata, axis, key, permute):
    expected = READERS[axis, key](adata)
    permute_table(adata, axis, key, permute)
    assert_array_equal(READERS[axis, key](adata), expected)
    reversed_view = slice_axis(adata, axis, slice(None, None, -1))
    assert_array_equal(READERS[axis, key](reversed_view), expected[::-1])


@for_each_table
@pytest.mark.parametrize(
    "rename",
    [
        lambda names: names + "x",
        lambda names: names[::-1],
        lambda names: names[np.arange(len(names)) // 2],
        lambda names: range(len(names)),
    ],
    ids=["new_names", "exchanged_names", "duplicate_names", "integers"],
)
@pytest.mark.filterwarnings("ignore:.*names are not unique", "ignore:Transforming to str")
def test_renamed_rows_keep_their_values(adata, axis, key, rename):
    expected, annotations = READERS[axis, key](adata), getattr(adata, axis)
    annotations.index = rename(annotations.index)
    assert_array_equal(READERS[axis, key](adata), expected)
    if key == "topics":
        assert_array_equal(READERS[axis, key](slice_axis(adata, axis, slice(9))), expected[:9])


@for_each_table
@for_each_permutation
@pytest.mark.parametrize("change", ["assign_index", "assign_names", "concat"])
def test_permuted_table_without_usable_labels_is_rejected(adata, axis, key, permute, change):
    permute_table(adata, axis, key, permute)
    annotations = getattr(adata, axis)
    if change == "assign_index":
        annotations.index = annotations.index + "x"
    elif change == "assign_names":
        setattr(adata, f"{axis}_names", annotations.index + "x")
    else:
        halves = [slice_axis(adata, axis, rows) for rows in (slice(9), slice(9, None))]
        adata = ad.concat(halves, axis=axis, merge="same", uns_merge="first")
    with pytest.raises(ValueError, match=ALIGNMENT_ERROR):
        READERS[axis, key](adata)


@pytest.mark.parametrize("axis", ["obs", "var"])
@for_each_permutation
def test_subset_of_permuted_table_is_rejected(adata, axis, permute):
    permute_table(adata, axis, "topics", permute)
    with pytest.raises(ValueError, match=ALIGNMENT_ERROR):
        st.get.top_genes(slice_axis(adata, axis, slice(1, 20)))


def test_permutation_is_rejected_where_checksums_are_missing_or_constant():
    single_topic = simulate_fitted_adata()
    st.tl.merge_topics(single_topic, ["k1", "k2", "k3", "k4"])
    for adata in (single_topic, ad.read_h5ad(DATA_DIRECTORY / "format_1.h5ad")):
        expected = st.get.top_genes(adata)
        adata.varm["topics"] = adata.varm["topics"].iloc[::-1]
        with pytest.raises(ValueError, match=r"cannot be aligned.*\.loc\[adata.var_names\]"):
            st.get.top_genes(adata)
        adata.varm["topics"] = adata.varm["topics"].loc[adata.var_names]
        adata.var.index = adata.var.index + "x"
        assert_array_equal(st.get.top_genes(adata), expected + "x")


def test_permuted_user_coordinates_are_rejected(adata):
    adata.obsm["spatial"] = pd.DataFrame(np.arange(80).reshape(40, 2), adata.obs_names).iloc[::-1]
    with pytest.raises(ValueError, match=r"obsm\['spatial'\] cannot be aligned"):
        st.get.topics_adata(adata)


def test_rows_lost_by_concat_after_renaming_are_rejected(adata):
    adata.var.index = ["renamed", *adata.var_names[1:]]
    joined = ad.concat([adata[:9], adata[9:, :-1]], merge="first", uns_merge="first")
    with pytest.raises(ValueError, match="NaN in 1 rows"):
        st.get.top_genes(joined)


@pytest.mark.parametrize("convert", [lambda table: table.round(5), lambda table: table.astype("f")])
def test_reduced_precision_is_accepted_after_renaming(adata, convert):
    expected = adata.obsm["topics"].to_numpy()
    adata.obsm["topics"] = convert(adata.obsm["topics"])
    for names in (adata.obs_names, adata.obs_names + "x", adata.obs_names[::-1]):
        adata.obs.index = names
        assert_allclose(st.get.topics_adata(adata).X, expected, atol=1e-5)


@pytest.mark.parametrize(
    "relabel",
    [
        lambda batches: batches.cat.rename_categories(["x", "y", "z"]),
        lambda batches: batches.cat.rename_categories(["b2", "b0", "b1"]),
        lambda batches: batches.cat.reorder_categories(["b2", "b0", "b1"]),
        lambda batches: batches.where(batches != "b2", "b0"),
    ],
    ids=["renamed", "exchanged", "reordered", "merged"],
)
def test_relabelled_batches_keep_their_factors(adata, relabel, tmp_path):
    factors = add_batches(adata)
    rates = adata.obsm["topics"].to_numpy() @ adata.varm["topics"].to_numpy().T
    expected = adata.obs[["topics_size_factor"]].to_numpy() * rates * factors
    is_kept = (adata.obs["topics_batch"] != "b1").to_numpy()
    adata.obs["topics_batch"] = relabel(adata.obs["topics_batch"])
    subset = write_and_read(adata[is_kept].copy(), tmp_path, "h5ad")
    assert_allclose(st.get.expected_counts(subset), expected[is_kept], rtol=1e-5)


@pytest.mark.parametrize("labels", ["abcd", "1023", "0023"])
@pytest.mark.parametrize("file_name", ["format_1.h5ad", "format_2.h5ad"])
def test_relabelled_batches_without_stored_indices_are_rejected(file_name, labels):
    adata = ad.read_h5ad(DATA_DIRECTORY / file_name)
    assert_allclose(st.get.loglik(adata[1::2]), st.get.loglik(adata)[1::2])
    codes = adata.obs["topics_batch"].cat.codes
    adata.obs["topics_batch"] = pd.Categorical(np.array([*labels])[codes], [*dict.fromkeys(labels)])
    with pytest.raises(ValueError, match=r"topics_batch.*has the categories"):
        st.get.loglik(adata)


def test_sorted_topics_table_keeps_topic_order(adata):
    st.tl.fit_poisson_nmf(adata, 3, max_iter=3, tol=0)
    expected = st.get.topics_adata(adata, key="nmf").to_df()
    adata.uns["nmf"]["topics"] = adata.uns["nmf"]["topics"].iloc[::-1].reset_index(drop=True)
    pd.testing.assert_frame_equal(st.get.topics_adata(adata, key="nmf").to_df(), expected)


@pytest.mark.parametrize(("key", "table_name"), [("topics_de", "table"), ("topics", "topics")])
def test_sorting_a_table_in_uns_does_not_change_differential_expression(key, table_name):
    adata = ad.read_h5ad(DATA_DIRECTORY / "format_2.h5ad")
    expected = st.get.differential_expression(adata)
    adata.uns[key][table_name] = adata.uns[key][table_name][::-1]
    pd.testing.assert_frame_equal(st.get.differential_expression(adata), expected)
