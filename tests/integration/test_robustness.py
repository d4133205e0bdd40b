"""Edge cases give a valid result or a clear error, and never a partly written AnnData."""

import traceback
from copy import deepcopy

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as strategy
from matplotlib import pyplot as plt
from scipy import sparse

import sctopics as st
from sctopics._store import _writing
from tests.helpers.simulated import fit_in_place, simulate_mixtures

# Our own warnings are allowed, but not NumPy's about NaN or overflow.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def add_random_fit(adata):
    genes = np.random.default_rng(0).dirichlet(np.ones(adata.n_vars), 2).T
    st.tl.add_fit(adata, np.full((adata.n_obs, 2), 0.5), gene_probabilities=genes)


FITS = {
    "fit_topics": lambda adata: st.tl.fit_topics(adata, 3),
    "batch_key": lambda adata: st.tl.fit_topics(adata, 2, batch_key="group"),
    "n_init": lambda adata: st.tl.fit_topics(adata, 2, n_init=2),
    "clusters": lambda adata: st.tl.fit_topics(adata, init="group"),
    "fit_lda": lambda adata: st.tl.fit_lda(adata, 3),
    "fit_poisson_nmf": lambda adata: st.tl.fit_poisson_nmf(adata, 1, key_added="topics"),
    "fit_groups": lambda adata: st.tl.fit_groups(adata, "group"),
    "add_fit": add_random_fit,
}
WRITERS = {
    "project": lambda adata: st.tl.project(adata, adata.copy(), key_added="projected"),
    "merge_topics": lambda adata: st.tl.merge_topics(adata, ["k1", "k2"], key_added="merged"),
    "to_poisson": lambda adata: st.tl.to_poisson(adata, key_added="poisson"),
    "rename_topics": lambda adata: st.tl.rename_topics(adata, {"k1": "T/NK $1"}),
    "check_model": st.tl.check_model,
    "differential_expression": lambda adata: st.tl.differential_expression(adata, n_draws=64),
    "differential_abundance": lambda adata: st.tl.differential_abundance(
        adata, "group", sample_key="sample", min_cells=1
    ),
    "embed": lambda adata: st.tl.embed(adata, "pca"),
    "select_n_topics": lambda adata: st.tl.select_n_topics(adata, [1, 2]),
    "split_counts": st.pp.split_counts,
}
#: Each returns numbers, none of which may be NaN.
READERS = {
    "loglik": st.get.loglik,
    "deviance": st.get.deviance,
    "expected_counts": st.get.expected_counts,
    "summary": lambda adata: st.get.summary(adata).topics["mean_proportion"],
    "compare_fits": lambda adata: st.get.compare_fits(adata, "topics")[["loglik", "deviance"]],
    "top_genes": lambda adata: np.where(st.get.top_genes(adata).isna(), np.nan, 0),
    "check_model": lambda adata: st.get.check_model(adata).genes[["mean", "expected_mean"]],
    "de": lambda adata: st.get.differential_expression(adata)[["lfc", "z", "lfsr"]],
    "da": lambda adata: st.get.differential_abundance(adata)[["pvalue", "padj"]],
    "selection": lambda adata: adata.uns.get("select_n_topics", {}).get("table", 0),
}


def add_labels(adata, labels=("a", "b")):
    cells = np.arange(adata.n_obs)
    adata.obs["group"] = [labels[cell % 2] for cell in cells]
    adata.obs["sample"] = cells % 6
    return adata


def snapshot_adata(adata):
    parts = ("obs", "var", "obsm", "varm", "layers", "uns")
    return to_comparable({"X": adata.X} | {part: getattr(adata, part) for part in parts})


def to_comparable(value):
    """Return a copy that `np.testing.assert_equal` can compare, without the timings."""
    if sparse.issparse(value):
        return value.toarray()
    if hasattr(value, "items") and not isinstance(value, pd.Series):
        return {name: to_comparable(part) for name, part in value.items() if name != "seconds"}
    return value.tolist() if isinstance(value, pd.Series) else deepcopy(value)


def try_call(call, adata):
    """Return whether the call succeeded, and its result. Only the package may raise."""
    before = snapshot_adata(adata)
    try:
        return True, call(adata)
    except ValueError as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        if not (frame.filename.startswith(st.__path__[0]) and frame.line.startswith("raise")):
            raise
        np.testing.assert_equal(snapshot_adata(adata), before)
        return False, None


def assert_valid(adata, key):
    proportions = st.get.topics_adata(adata, key=key).X
    has_counts = (adata.X @ adata.var[f"{key}_genes"].to_numpy(float)) > 0
    np.testing.assert_allclose(proportions[has_counts].sum(axis=1), 1)
    assert (proportions[has_counts] >= 0).all()
    assert (adata.varm[key].to_numpy() >= 0).all()
    assert not np.isnan(adata.uns[key]["loglik"])


def find_raising_functions(adata, fit):
    """Call every function, validate the results, and return the names of those that raised."""
    if not try_call(FITS[fit], adata)[0]:
        return {fit}
    raising = {name for name, call in WRITERS.items() if not try_call(call, adata)[0]}
    for key in {"topics", "projected", "merged", "poisson"} & adata.uns.keys():
        assert_valid(adata, key)
    for name, call in READERS.items():
        succeeded, values = try_call(call, adata)
        assert not succeeded or not np.isnan(np.asarray(values, dtype=float)).any(), name
        raising |= set() if succeeded else {name}
    return raising


@pytest.mark.parametrize("fit", FITS)
@settings(max_examples=12)
@example(shape=(13, 6), mean=3, n_distinct=2, seed=0)
@example(shape=(6, 30), mean=1e9, n_distinct=1, seed=0)
@given(
    shape=strategy.tuples(*[strategy.sampled_from([13, 1, 2, 3, 6, 30])] * 2),
    mean=strategy.sampled_from([3, 0.05, 0.5, 1e9]),
    n_distinct=strategy.sampled_from([30, 1, 2]),
    seed=strategy.integers(0, 99),
)
def test_degenerate_counts_are_fitted_if_large_enough_and_otherwise_raise_cleanly(
    fit, shape, mean, n_distinct, seed
):
    rng = np.random.default_rng(seed)
    distinct_rows = rng.poisson(mean * rng.gamma(0.5, 2, (n_distinct, shape[1])))
    counts = sparse.csr_matrix(distinct_rows[np.arange(shape[0]) % n_distinct])
    raising = find_raising_functions(add_labels(ad.AnnData(counts)), fit)
    cell_totals, gene_totals = counts.sum(axis=1).A1, counts.sum(axis=0).A1
    gene_totals = gene_totals[gene_totals > 0]
    # Enough cells and genes for 3 topics and 2 batches, and no gene that dominates the others.
    is_large_enough = shape[0] >= 4 and cell_totals.all() and len(gene_totals) >= 3
    if is_large_enough and gene_totals.max() < 1e3 * np.median(gene_totals):
        assert raising.isdisjoint({fit, "loglik", "deviance", "expected_counts", "summary"})


@pytest.fixture(scope="module")
def expected_snapshot():
    adata = add_labels(simulate_mixtures(48, 40, depth=100))
    assert find_raising_functions(adata, "fit_topics") == set()
    return snapshot_adata(adata)


@settings(max_examples=10)
@given(
    layout=strategy.sampled_from(
        [np.asarray, np.asfortranarray, sparse.csc_matrix, sparse.csr_array, sparse.csc_array]
    ),
    dtype=strategy.sampled_from(["uint8", "int16", "uint64", "int64", "float64"]),
    is_view=strategy.booleans(),
)
def test_layouts_and_dtypes_change_no_result(expected_snapshot, layout, dtype, is_view):
    adata = add_labels(simulate_mixtures(48, 40, depth=100))
    adata.X = layout(adata.X.toarray().astype(dtype))
    adata = adata[np.arange(48)] if is_view else adata
    assert find_raising_functions(adata, "fit_topics") == set()
    np.testing.assert_equal(snapshot_adata(adata), expected_snapshot)


@pytest.mark.parametrize("fit", ["fit_topics", "fit_lda", "fit_groups"])
def test_duplicate_names_change_no_result(fit):
    unique, repeated = (add_labels(simulate_mixtures(48, 40)) for _ in range(2))
    repeated.obs_names, repeated.var_names = ["a", "b", "c"] * 16, ["x", "y"] * 20
    assert find_raising_functions(unique, fit) == find_raising_functions(repeated, fit) == set()
    for call in READERS.values():
        np.testing.assert_array_equal(call(repeated), call(unique))
    for plot in (st.pl.structure, st.pl.top_genes, st.pl.volcano, st.pl.check_model):
        plt.close(plot(repeated, show=False).figure)


@pytest.mark.parametrize("fit", ["batch_key", "clusters", "fit_groups"])
@pytest.mark.parametrize(
    "labels", [(7, 10), (0.5, 1.5), (False, True), ("CD4/CD8", "../$x_$"), ("k2", "k1"), ("", "é")]
)
def test_any_labels_are_fitted_drawn_and_saved(fit, labels, tmp_path):
    adata = add_labels(simulate_mixtures(48, 40), labels)
    assert find_raising_functions(adata, fit) == set()
    figure = st.pl.structure(adata, "group", show=False).figure
    figure.canvas.draw()
    plt.close(figure)
    adata.write_h5ad(tmp_path / "saved.h5ad")
    saved = ad.read_h5ad(tmp_path / "saved.h5ad")
    for call in READERS.values():
        np.testing.assert_equal(to_comparable(call(saved)), to_comparable(call(adata)))


@pytest.mark.parametrize("name", ["batch_key", "clusters", "fit_groups", "differential_abundance"])
@pytest.mark.parametrize("dtype", [float, "Int64", "category", object])
def test_missing_labels_raise(name, dtype):
    adata = fit_in_place(add_labels(simulate_mixtures(48, 40)))
    adata.obs["group"] = pd.Series([None, *[1, 2] * 23, 1], adata.obs_names).astype(dtype)
    with pytest.raises(ValueError, match=r"\['group'\] is missing for 1 cells \('0'\)"):
        (FITS | WRITERS)[name](adata)


def test_counts_above_float32_precision_are_fitted():
    adata = add_labels(simulate_mixtures(48, 40, depth=1e10))
    adata.X = adata.X.astype(np.int64)
    adata.X.data += 1
    assert find_raising_functions(adata, "fit_topics") == {"split_counts"}
    counts = adata.X.toarray()
    np.testing.assert_allclose(st.get.expected_counts(adata), counts, rtol=0.02)
    np.testing.assert_allclose(adata.obs["topics_size_factor"], counts.sum(axis=1), rtol=1e-4)


@pytest.mark.parametrize("name", [*FITS, *WRITERS])
def test_interrupt_at_any_write_leaves_adata_unchanged(name, monkeypatch):
    adata = fit_in_place(add_labels(simulate_mixtures(48, 40)), batch_key="sample")
    st.tl.embed(adata, "pca", scale=True)
    before, assign = snapshot_adata(adata), _writing._assign_fields

    def assign_and_interrupt(adata, fields):
        monkeypatch.undo()
        assign(adata, dict(list(fields.items())[:n_written]))
        raise KeyboardInterrupt

    for n_written in (1, 4, 100):  # noqa: B007
        monkeypatch.setattr(_writing, "_assign_fields", assign_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            (FITS | WRITERS)[name](adata)
        np.testing.assert_equal(snapshot_adata(adata), before)


@pytest.mark.parametrize("counts", [np.ones((5, 5)), pd.DataFrame(np.ones((5, 5)))])
def test_bare_matrix_raises_type_error(counts):
    readers = [getattr(st.get, name) for name in st.get.__all__ if name != "match_topics"]
    for call in [*readers, st.pp.check_counts, st.pp.filter_empty, FITS["fit_topics"]]:
        with pytest.raises(TypeError, match=f"Expected an AnnData, not {type(counts).__name__}"):
            call(counts)


def test_series_mask_is_aligned_by_name():
    adata = simulate_mixtures(48, 40)
    mask = pd.Series(np.arange(40) < 30, adata.var_names)
    st.tl.fit_topics(adata, 2, mask_var=mask[::-1])
    assert adata.var["topics_genes"].tolist() == mask.tolist()
    with pytest.raises(ValueError, match="lacks or repeats the genes '0'"):
        st.tl.fit_topics(adata, 2, mask_var=mask.add_prefix("gene"))
