import numpy as np
import pytest

import sctopics as st
from tests.helpers.simulated import fit_in_place, has_no_results


@pytest.fixture(scope="module")
def rare_program():
    """Return counts with an activity in 3% of the cells, its top genes, and unrelated genes."""
    adata = st.datasets.simulate_programs(2000, 4000, 4, strength=0.75, active_share=0.03)
    fold_changes, rng = adata.varm["fold_changes"][:, -1], np.random.default_rng(0)
    program_genes = np.argsort(-adata.varm["truth"]["k5"].to_numpy() * np.log(fold_changes))[:30]
    unrelated_genes = rng.choice(np.flatnonzero(fold_changes == 1), 15, replace=False)
    return adata, adata.var_names[program_genes], adata.var_names[unrelated_genes]


def test_noisy_gene_set_recovers_its_program(rare_program):
    adata, program_genes, unrelated_genes = rare_program
    adata = fit_in_place(
        adata.copy(), 5, gene_sets={"activity": [*program_genes[::2], *unrelated_genes]}
    )
    is_deep = adata.X.sum(axis=1).A1 >= 1000
    assert (
        np.corrcoef(adata.obsm["X_truth"][is_deep, -1], adata.obsm["X_topics"][is_deep, 0])[0, 1]
        > 0.7
    )
    assert adata.uns["topics"]["topics"]["gene_set"].tolist() == ["activity", "", "", "", ""]
    top_genes = st.get.top_genes(adata, 15)["activity"]
    assert top_genes.isin(program_genes[1::2]).any()
    assert top_genes.isin(unrelated_genes).sum() <= 1
    st.tl.fit_topics(adata, init="topics")
    assert np.count_nonzero(adata.varm["topics_guides"]) >= 15


def test_random_sets_get_no_topic(rare_program):
    adata, rng = rare_program[0].copy(), np.random.default_rng(1)
    gene_sets = {f"random {n}": rng.choice(adata.var_names, 60, replace=False) for n in range(4)}
    markers = np.argsort(-adata.varm["truth"]["k2"] * np.log(adata.varm["fold_changes"][:, 1]))
    gene_sets["type"] = adata.var_names[markers[:20]]
    with pytest.warns(UserWarning, match="do not support the gene sets 'random 0'"):
        fit_in_place(adata, 5, gene_sets=gene_sets)
    assert list(adata.uns["topics"]["params"]["unsupported_sets"]) == list(gene_sets)[:4]
    assert list(st.get.top_genes(adata)) == ["type", "k2", "k3", "k4", "k5"]
    correlations = np.corrcoef(adata.obsm["X_topics"][:, 0], adata.obsm["X_truth"].T)[0, 1:]
    assert correlations[1] > 0.8


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ("abc", {}, "gene_sets has 3 sets"),
        (["k2"], {}, "named like topics' ids"),
        ("a", {"estimator": "mle"}, "estimator"),
        ("a", {"init": "random"}, "init"),
    ],
)
def test_invalid_arguments_raise(names, options, message):
    adata = st.datasets.simulate_toy(50, 20, 2)
    adata = type(adata)(adata.X, var=adata.var[[]])
    with pytest.raises(ValueError, match=message):
        fit_in_place(adata, 2, gene_sets=dict.fromkeys(names, adata.var_names[:8]), **options)
    assert has_no_results(adata)
