from dataclasses import replace

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sctopics as st
from sctopics._store import read_fit, write_fit
from tests.helpers.stored_fits import simulate_fitted_adata

TOPICS = ["B", "T", "activity", "dying", "ribosomes", "one gene", "private", "doublets"]


def simulate_defective_fit():
    """Return two cell types from four donors, without counts, and one topic per flag."""
    names = [f"G{index}" for index in range(300)]
    names += [f"mt-Nd{index}" for index in range(10)] + [f"Rpl{index}" for index in range(30)]
    names += ["Rps6ka1", "Mt1"]
    genes = np.ones((len(names), 8))
    for topic, first in ((0, 0), (1, 30), (2, 60), (6, 90), (7, 120)):
        genes[first : first + 30, topic] = 10
    genes[300:310, 3], genes[310:340, 4], genes[-1, 5] = 30, 15, 300
    cell = np.arange(400)
    cells = np.full((400, 8), 1e-3)
    cells[cell, cell // 200] = 1
    cells[cell % 5 == 0, 2], cells[cell % 7 == 0, 3], cells[cell % 9 == 0, 4] = 0.5, 0.5, 0.5
    cells[:20, 5], cells[cell % 4 == 1, 6], cells[:3, 7] = 0.5, 0.4, 2
    obs = pd.DataFrame({"type": np.where(cell < 200, "B cell", "T cell"), "donor": cell % 4})
    adata = ad.AnnData(obs=obs.rename(index=str), var=pd.DataFrame(index=names))
    cells = pd.DataFrame(cells / cells.sum(axis=1, keepdims=True), adata.obs_names, TOPICS)
    genes = pd.DataFrame(genes / genes.sum(axis=0), names, TOPICS)
    st.tl.add_fit(adata, cells, gene_probabilities=genes, size_factors=np.full(400, 1e3))
    return adata


def test_flags_equal_simulated_defects():
    adata = simulate_defective_fit()
    quality = st.get.topic_quality(adata, sample_key="donor", groupby="type")
    private = adata.obsm["topics"].iloc[:, 6].groupby(adata.obs["donor"]).sum()
    assert quality["flags"].to_dict() == dict.fromkeys(TOPICS, "") | {
        "dying": "47% of its counts are mitochondrial",
        "ribosomes": "59% of its counts are ribosomal",
        "one gene": "it rests mostly on 1 gene",
        "private": f"{private[1] / private.sum():.0%} of it lies in one sample, '1'",
        "doublets": "it makes up a tenth or more of only 3 cells",
    }
    assert_allclose(quality.loc["B", ["mitochondrial", "ribosomal"]].tolist(), [10 / 612, 30 / 612])
    assert quality.loc["T", "n_genes"] in (20, 21)
    assert quality["role"].iloc[[0, 2, 5]].tolist() == ["identity", "activity", "state"]
    assert quality.loc["T", "groups"] == "T cell"


def test_symbol_column_is_detected_for_ensembl_ids():
    adata, expected = simulate_defective_fit(), st.get.topic_quality(simulate_defective_fit())
    symbols = adata.var_names.to_numpy()
    adata.var_names = [f"ENSMUSG{index:011}.2" for index in range(adata.n_vars)]
    assert st.get.topic_quality(adata)[["mitochondrial", "ribosomal"]].isna().all(axis=None)
    adata.var["description"] = "about " + symbols
    adata.var["feature_name"] = pd.Categorical(symbols)
    pd.testing.assert_frame_equal(st.get.topic_quality(adata), expected)


def test_gene_families_are_detected_with_a_genome_prefix():
    adata = simulate_defective_fit()
    expected = st.get.topic_quality(adata)
    adata.var_names = "mm10___" + adata.var_names
    pd.testing.assert_frame_equal(st.get.topic_quality(adata), expected)


def test_summary_shows_stability_flag_and_unsupported_sets():
    adata = simulate_fitted_adata(100, 200)
    fit = read_fit(adata, "topics")
    topics = fit.topics.assign(stability=[0.3, 1, 1, 1])
    write_fit(adata, "topics", replace(fit, topics=topics, params={"unsupported_sets": ["a"]}))
    summary = st.get.summary(adata)
    assert "k1: other starts do not find it again (stability 0.30)" in repr(summary)
    assert "do not support these gene sets, which have no topic: 'a'" in repr(summary)
    assert "KKT" not in repr(summary)


def test_agreement_requires_current_differential_expression():
    adata = simulate_fitted_adata(200, 200, 3)
    st.tl.fit_topics(adata, 3)
    assert st.get.topic_quality(adata)["agreement"].isna().all()
    st.tl.differential_expression(adata, n_draws=64)
    assert st.get.topic_quality(adata)["agreement"].between(0.9, 1).all()
    assert st.get.topic_quality(adata[:100])["agreement"].isna().all()
    with pytest.raises(ValueError, match="holds no result"):
        st.get.topic_quality(adata, de_key="other")


@pytest.mark.parametrize("proportions", [[[1], [1], [np.nan]], [[1, 0], [1, 0], [np.nan] * 2]])
def test_proportions_only_fit_with_empty_cell_or_topic(proportions):
    adata = simulate_fitted_adata(3)
    adata.obs["sample"], adata.obs["type"] = ["a", "a", "b"], ["x", None, "y"]
    st.tl.add_fit(adata, proportions)
    quality = st.get.topic_quality(adata, sample_key="sample", groupby="type")
    assert quality.loc["k1", ["n_cells", "groups", "flags"]].tolist() == [2, "x", ""]
    assert quality["flags"].iloc[1:].str.endswith("of no cell").all()
