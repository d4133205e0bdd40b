"""Simulated topics with known markers, for the tests of labelling and matching."""

import anndata as ad
import numpy as np
import pandas as pd

import sctopics as st

N_GENES, N_MARKERS = 1500, 40


def get_markers(program):
    """Return the genes that `program` upregulates."""
    return [f"GENE{index}" for index in range(N_MARKERS * program, N_MARKERS * (program + 1))]


def simulate_profiles(programs, seed=0):
    """Return genes x topics probabilities, with a platform bias and noise that depend on `seed`."""
    rng = np.random.default_rng(seed)
    levels = np.random.default_rng(0).lognormal(0, 1, N_GENES) * rng.lognormal(0, 0.5, N_GENES)
    rates = levels[:, None] * rng.lognormal(0, 0.2, (N_GENES, len(programs)))
    table = pd.DataFrame(rates, [f"GENE{index}" for index in range(N_GENES)])
    for topic, program in enumerate(programs):
        table.loc[get_markers(program), topic] *= 10
    return (table / table.sum()).set_axis([f"k{k + 1}" for k in range(len(programs))], axis=1)


def simulate_study(programs, seed=0):
    """Return an AnnData with a fit of `programs`, and no counts."""
    genes = simulate_profiles(programs, seed)
    proportions = np.random.default_rng(seed).dirichlet(np.ones(len(programs)), 50)
    adata = ad.AnnData(obs=pd.DataFrame(index=np.arange(50).astype(str)), var=genes[[]])
    st.tl.add_fit(adata, proportions, gene_probabilities=genes, size_factors=np.full(50, 1e4))
    return adata


def index_by_ensembl_ids(adata):
    adata = adata.copy()
    adata.var["symbol"] = adata.var_names
    adata.var_names = [f"ENSG{index:011}.7" for index in range(adata.n_vars)]
    return adata
