"""Write format_2.h5ad: simulated counts with every kind of result that format 2 stores.

It also writes programs_2.h5ad, the default fit's programs. format_1.h5ad came from the same calls
in version 0.2.0, up to `add_fit`, on fewer genes.

The committed files represent those that users have saved. Do not regenerate them to make a test
pass: a change that breaks them needs a new format number, and new files beside these.
"""

from pathlib import Path

import anndata as ad
import numpy as np

import sctopics as st


def compute_all_results() -> ad.AnnData:
    """Run each function that stores something."""
    adata = st.datasets.simulate_lda(48, 150, 3, eta=0.5, size=1500)
    adata.obs["sample"] = np.arange(48) % 4
    adata.obs["treated"] = adata.obs["sample"] >= 2
    st.tl.select_n_topics(adata, [2, 3, 4])
    st.tl.fit_topics(adata, 3, batch_key="sample", n_init=3)
    st.tl.rename_topics(adata, {"k2": "T/NK"})
    st.tl.differential_expression(adata)
    st.tl.differential_abundance(adata, "treated", sample_key="sample")
    st.tl.check_model(adata)
    st.tl.embed(adata, "pca")
    st.tl.fit_poisson_nmf(adata, 3, mask_var=np.arange(150) > 1)
    st.tl.fit_lda(adata, 3, alpha=[1, 0.5, 0.25], key_added="lda")
    st.tl.merge_topics(adata, ["k1", "k3"], key="lda", key_added="merged")
    st.tl.project(adata, adata[:, 3:], key="lda", key_added="projected")
    st.tl.fit_groups(adata, "sample", key_added="groups")
    st.tl.add_fit(adata, adata.obsm["truth"], key_added="plain")
    markers = adata.varm["truth"].idxmax(axis=1)
    gene_sets = {f"set {topic}": list(genes.index) for topic, genes in markers.groupby(markers)}
    genes = adata.varm["truth"]
    top_markers = list((genes["k1"] / genes.sum(axis=1)).nlargest(20).index)
    st.tl.annotate_topics(adata, gene_sets, rename=False)
    st.tl.fit_topics(adata, 3, gene_sets={"first": top_markers}, key_added="guided")
    st.tl.fit_topics(adata, 3, estimator="mle", key_added="mle")
    st.tl.project(adata, st.get.programs(adata)[:2], n_new_topics=1, key_added="extended")
    return adata


if __name__ == "__main__":
    results = compute_all_results()
    results.write_h5ad(Path(__file__).with_name("format_2.h5ad"))
    st.get.programs(results).write_h5ad(Path(__file__).with_name("programs_2.h5ad"))
