"""Artifacts of preprocessing do not become topics, and real structure is not mistaken for one."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from hypothesis import given, strategies
from scipy import sparse

import sctopics as st
from sctopics._core.matrix.counts import build_counts
from sctopics._core.screening.batch_overlap import are_batches_disjoint
from sctopics._core.screening.duplicates import find_duplicate_cells
from sctopics._core.screening.outer_join import find_unmeasured_genes
from tests.helpers.simulated import (
    has_no_results,
    sample_counts,
    simulate_gene_probabilities,
    simulate_mixtures,
)

FIT_FUNCTIONS = {
    "fit_topics": lambda adata: st.tl.fit_topics(adata, 3),
    "fit_lda": lambda adata: st.tl.fit_lda(adata, 3),
    "fit_poisson_nmf": lambda adata: st.tl.fit_poisson_nmf(adata, 3, key_added="topics"),
}
ALL_FIT_FUNCTIONS = FIT_FUNCTIONS | {"fit_groups": lambda adata: st.tl.fit_groups(adata, "group")}


def simulate_outer_join(study_sizes, missing_genes):
    """Return the outer join of studies that each lack a range of genes, without study labels."""
    adata = simulate_mixtures(sum(study_sizes), 300, depth=1500)
    studies = [
        adata[cells][:, ~np.isin(np.arange(300), genes)]
        for cells, genes in zip(
            np.split(np.arange(adata.n_obs), np.cumsum(study_sizes)[:-1]),
            missing_genes,
            strict=True,
        )
    ]
    return ad.concat(studies, join="outer")[:, adata.var_names].copy()


def append_rows(adata, matrix):
    return ad.AnnData(sparse.vstack([adata.X, sparse.csr_matrix(matrix)], "csr", np.float32))


def simulate_droplets(adata, droplet_count, depth):
    ambient_profile = adata.X.sum(axis=0).A1 / adata.X.sum()
    return np.random.default_rng(0).poisson(depth * ambient_profile, (droplet_count, adata.n_vars))


@pytest.mark.parametrize("function", ALL_FIT_FUNCTIONS)
def test_fit_of_outer_join_equals_fit_of_inner_join(function):
    outer = simulate_outer_join([150, 150], [range(30), range(30, 50)])
    outer.obs["group"] = pd.Categorical(np.arange(outer.n_obs) % 3)
    inner = outer[:, 50:].copy()
    with pytest.warns(UserWarning, match="50 genes .* outer join") as records:
        ALL_FIT_FUNCTIONS[function](outer)
    ALL_FIT_FUNCTIONS[function](inner)
    np.testing.assert_array_equal(outer.var["topics_genes"], np.arange(300) >= 50)
    np.testing.assert_allclose(
        *(st.get.expected_counts(x)[inner.var_names] for x in (outer, inner)), rtol=1e-5
    )
    assert outer.uns["topics"]["params"]["warnings"] == [str(record.message) for record in records]
    assert "warnings" not in inner.uns["topics"]["params"]


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize(
    ("study_sizes", "missing_genes"),
    [
        ([540, 60], [range(30), []]),
        ([560, 40], [[], range(30)]),
        ([150] * 4, [range(20), range(10, 40), range(40, 60), []]),
    ],
)
def test_unmeasured_genes_are_found_without_labels(study_sizes, missing_genes, is_shuffled):
    adata = simulate_outer_join(study_sizes, missing_genes)
    if is_shuffled:
        adata = adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()
    with pytest.warns(UserWarning, match="outer join"):
        st.tl.fit_topics(adata, 3)
    assert set(np.flatnonzero(~adata.var["topics_genes"])) == set().union(*missing_genes)


def test_study_labels_reveal_outer_join_of_shallow_shuffled_cells():
    adata = simulate_mixtures(800, 300, depth=120)
    adata.obs["study"] = np.where(np.random.default_rng(0).random(800) < 0.5, "a", "b")
    adata.X = adata.X.toarray()
    adata.X[adata.obs["study"] == "b", :20] = 0
    assert "outer join" in st.pp.check_counts(adata).warnings[0]


@pytest.mark.parametrize("is_joined", [False, True])
@pytest.mark.parametrize(("depth", "batch_deviation"), [(150, 0), (3000, 1.2)])
def test_outer_join_is_found_in_sparse_counts_and_under_batch_effects(
    depth, batch_deviation, is_joined
):
    rng, studies = np.random.default_rng(0), np.arange(700) // 400
    rates = rng.dirichlet([0.1] * 4, 700) @ rng.dirichlet([0.5] * 3000, 4)
    rates *= rng.lognormal(0, batch_deviation, (2, 3000))[studies]
    adata = sample_counts(depth * rates / rates.sum(axis=1, keepdims=True), rng)
    parts = {"a": adata[:400], "b": adata[400:, 300 * is_joined :]}
    adata = ad.concat(parts, join="outer", label="study")[:, adata.var_names]
    is_unmeasured = find_unmeasured_genes(build_counts(adata.X), [studies])
    totals = adata.X.sum(axis=0).A1
    assert is_unmeasured.any() == is_joined
    assert (totals @ is_unmeasured > 0.8 * totals[:300].sum()) == is_joined
    assert totals[300:] @ is_unmeasured[300:] < 0.02 * totals.sum()


def test_outer_join_of_real_studies_excludes_the_mitochondrial_genes(real):
    adata = ad.concat([real("kang_ifnb"), real("pbmc3k")], join="outer")
    unmeasured = adata.var_names[find_unmeasured_genes(build_counts(adata.X))]
    assert {"MT-CO1", "MT-ND4"} <= set(unmeasured)
    assert not {"ISG15", "CD3D", "PPBP"} & set(unmeasured)


def test_outer_join_adds_no_topic_and_warns_once():
    adata = simulate_outer_join([200, 200], [[], range(30)])
    for function in (st.tl.select_n_topics, st.tl.fit_topics):
        with pytest.warns(UserWarning, match="outer join") as records:
            function(adata)
        assert len(records) == 1
        assert adata.uns["select_n_topics"]["recommended"] == 3


def test_mask_of_all_genes_keeps_zero_filled_genes():
    adata = simulate_outer_join([100, 100], [[], range(30)])
    st.tl.fit_topics(adata, 3, mask_var=np.ones(300, bool))
    st.tl.fit_topics(adata, init="topics")
    assert adata.var["topics_genes"].all()


def test_outer_join_without_shared_genes_raises():
    first, second = (
        simulate_mixtures(100, 1500, depth=3000),
        simulate_mixtures(100, 1500, seed=1, depth=3000),
    )
    second.var_names, second.obs_names = "id" + second.var_names, "cell" + second.obs_names
    adata = ad.concat([first, second], join="outer")
    with pytest.raises(ValueError, match=r"outer join.*same gene identifiers"):
        st.tl.fit_topics(adata, 3)
    assert has_no_results(adata)


@pytest.mark.parametrize("type_count", [2, 3, 6])
def test_exclusive_markers_are_not_an_outer_join(type_count):
    cell_types = np.arange(300) * type_count // 300
    rates = np.c_[5 * np.kron(np.eye(type_count), np.ones(20)), np.full((type_count, 100), 2)]
    adata = sample_counts(rates[cell_types], np.random.default_rng(0))
    adata.obs["cell_type"] = pd.Categorical(cell_types)
    assert st.pp.check_counts(adata).warnings == ()


@pytest.mark.parametrize("seed", range(3))
def test_topics_with_disjoint_genes_are_not_an_outer_join(seed):
    report = st.pp.check_counts(
        st.datasets.simulate_lda(400, 200, 4, alpha=0.01, eta=0.01, rng=seed)
    )
    assert (report.problem, report.warnings) == (None, ())


@pytest.mark.parametrize(
    "name", ["pbmc_facs", "her2_spatial", "granja_atac", "tasic_reference", "merfish_hypothalamus"]
)
def test_real_populations_are_not_artifacts(real, name):
    report = st.pp.check_counts(real(name))
    assert (report.problem, report.warnings) == (None, ())


@pytest.mark.parametrize("depth", [0.5, 10, 80])
def test_empty_droplets_raise_and_the_advised_filter_removes_them(depth):
    cells = simulate_mixtures(200, 300, depth=2000)
    adata = append_rows(cells, simulate_droplets(cells, 3000, depth))
    for function in (*FIT_FUNCTIONS.values(), st.tl.select_n_topics):
        with pytest.raises(ValueError, match=r"3,000 of 3,200 barcodes .* empty droplets") as error:
            function(adata)
    assert has_no_results(adata)
    assert st.pp.check_counts(adata).problem == str(error.value)
    sc.pp.filter_cells(
        adata, min_counts=int(str(error.value).split("min_counts=")[1].split(")")[0])
    )
    assert (adata.X != cells.X).nnz == 0


def test_mask_of_all_genes_keeps_shallow_barcodes_of_one_profile():
    cells = simulate_mixtures(200, 300, depth=2000)
    adata = append_rows(cells, simulate_droplets(cells, 300, 50))
    assert "mask_var" in st.pp.check_counts(adata).problem
    st.tl.fit_topics(adata, mask_var=np.ones(300, bool))
    assert adata.obsm["topics"].notna().all(axis=None)


@pytest.mark.parametrize("fraction", [0.003, 0.03])
def test_shallow_cells_are_not_droplets(fraction):
    adata = simulate_mixtures(3200, 300, depth=2000)
    shallow = np.random.default_rng(0).binomial(adata.X[200:].toarray().astype(int), fraction)
    assert st.pp.check_counts(append_rows(adata[:200], shallow)).ok


def test_uniform_cell_type_of_low_rna_content_is_not_droplets():
    rng = np.random.default_rng(0)
    cell_types = np.r_[np.arange(300) % 3, np.zeros(1000, int)]
    depths = np.r_[np.full(300, 5000), np.full(1000, 200)]
    adata = sample_counts(
        depths[:, None] * simulate_gene_probabilities(300, 3, rng).T[cell_types], rng
    )
    assert st.pp.check_counts(adata).ok


@given(
    shape=strategies.tuples(strategies.integers(24, 120), strategies.integers(1, 60)),
    group_count=strategies.integers(1, 4),
    depth_spread=strategies.sampled_from([0, 3]),
    seed=strategies.integers(0, 99),
)
def test_checks_handle_any_block_pattern_of_zeros(shape, group_count, depth_spread, seed):
    rng = np.random.default_rng(seed)
    groups = np.sort(rng.integers(group_count, size=shape[0]))
    rates = rng.gamma(1, 3, (group_count, shape[1])) * (rng.random((group_count, shape[1])) < 0.6)
    adata = sample_counts(rng.lognormal(0, depth_spread, (shape[0], 1)) * rates[groups], rng)
    report = st.pp.check_counts(adata)
    if adata.X.nnz:
        assert report.ok or "outer join" in report.problem or "droplets" in report.problem
        assert not are_batches_disjoint(build_counts(adata.X), groups) or group_count > 1


def test_duplicated_cells_do_not_change_the_selection():
    adata = simulate_mixtures(200, 300, size=2, depth=1500)
    duplicated = append_rows(adata, sparse.vstack([adata.X, adata.X[:50]]))
    for data in (adata, duplicated):
        st.tl.select_n_topics(data, range(2, 9))
    expected, actual = (data.uns["select_n_topics"] for data in (adata, duplicated))
    assert actual["recommended"] == expected["recommended"] == 3
    np.testing.assert_allclose(
        *(result["table"]["heldout_loglik"] for result in (actual, expected)), rtol=0.01
    )


def test_only_rows_that_are_improbable_by_chance_are_duplicates():
    deep, shallow = simulate_mixtures(50, 300), simulate_mixtures(2000, 300, depth=2).X.toarray()
    assert len(np.unique(shallow[shallow.any(axis=1)], axis=0)) < shallow.any(axis=1).sum()
    adata = append_rows(deep, np.vstack([shallow, deep.X[[7, 7, 9]].toarray()]))
    assert np.flatnonzero(find_duplicate_cells(build_counts(adata.X))).tolist() == [
        2050,
        2051,
        2052,
    ]


@pytest.mark.parametrize("has_supported_set", [False, True])
def test_unsupported_gene_sets_do_not_count_towards_n_topics(has_supported_set, tmp_path):
    rng = np.random.default_rng(0)
    rates = rng.lognormal(size=500) * (1 + 5 * (np.arange(500) // 25 == np.arange(3)[:, None]))
    adata = sample_counts(rates[np.arange(300) % 3], rng)
    unsupported = {f"random {i}": rng.choice(adata.var_names[75:], 10, False) for i in range(8)}
    supported = {"markers": adata.var_names[:25]} if has_supported_set else {}
    with pytest.warns(UserWarning, match="do not support") as records:
        st.tl.fit_topics(adata, gene_sets=unsupported | supported, checkpoint=tmp_path / "fit")
    result = adata.uns["topics"]
    assert len(records) == 1
    assert list(result["params"]["unsupported_sets"]) == list(unsupported)
    assert result["topics"]["gene_set"].tolist() == ["markers" * has_supported_set, "", ""]


def test_batch_key_warns_only_if_it_separates_populations():
    rng, cell_types = np.random.default_rng(0), np.arange(400) % 4
    donors = rng.integers(2, size=400)
    rates = (
        1000
        * simulate_gene_probabilities(300, 4, rng).T[cell_types]
        * rng.lognormal(0, 0.8, (2, 300))[donors]
    )
    adata = sample_counts(rates, rng)
    adata.obs["donor"] = donors
    st.tl.fit_topics(adata, 4, batch_key="donor")
    assert "warnings" not in adata.uns["topics"]["params"]

    adata = adata[donors == 0].copy()
    adata.obs["gate"] = cell_types[donors == 0] // 2
    with pytest.warns(UserWarning, match="batch_key='gate' have almost no cell types") as records:
        st.tl.fit_topics(adata, 4, batch_key="gate")
    assert adata.uns["topics"]["params"]["warnings"] == [str(records[0].message)]


@pytest.mark.parametrize("batch_count", [2, 6])
def test_batch_effects_larger_than_the_topics_are_not_disjoint_populations(batch_count):
    rng = np.random.default_rng(0)
    batches = rng.integers(batch_count, size=900)
    rates = 1000 * rng.dirichlet([0.3] * 4, 900) @ simulate_gene_probabilities(300, 4, rng).T
    adata = sample_counts(rates * rng.lognormal(0, 1.5, (batch_count, 300))[batches], rng, size=5)
    assert not are_batches_disjoint(build_counts(adata.X), batches)


@pytest.mark.parametrize(
    ("name", "column", "expected"),
    [
        ("pbmc_facs", "subpop", True),
        ("kang_donors", "sample", False),
        ("mixology_rnamix", "protocol", False),
        ("pancreas_segerstolpe", "donor", False),
    ],
)
def test_real_batches_are_disjoint_only_if_sorted(real, name, column, expected):
    adata = real(name)
    assert (
        are_batches_disjoint(build_counts(adata.X), pd.factorize(adata.obs[column])[0]) == expected
    )


@pytest.mark.parametrize(
    "name",
    [
        "CD3:SK7|CD3E|AHS0033|pAbO",
        "CCR7.CCR7.AHS0273.pAbO",
        "CD4-CD4-AHS0032-pAbO",
        "CD19 (Ab)",
        "SampleTag01_hs|stAbO",
        "SampleTag12_mm",
        "HTO.3",
        "MULTIseq_Bar4",
    ],
)
def test_antibodies_and_sample_tags_are_excluded_by_name(name):
    adata = simulate_mixtures(30, 5)
    adata.var_names = ["ABO", "PABPC1", "STAB1", "TAGLN", name]
    adata.var["feature_types"] = "Gene Expression"
    st.tl.fit_topics(adata, 2)
    assert adata.var["topics_genes"].tolist() == [True] * 4 + [False]
