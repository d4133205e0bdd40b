"""Realistic inputs give the result of clean counts, or an error whose hint leads to it."""

import logging
import re
from types import SimpleNamespace

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from numpy.testing import assert_allclose
from scipy import sparse

import sctopics as st

N_CELLS, N_GENES = 40, 60


def create_adata(fractional=False):
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.uniform(1, 3, (N_CELLS, 1)) * rng.gamma(1, 1, N_GENES))
    counts = counts * rng.uniform(0.7, 1, counts.shape) if fractional else counts
    adata = ad.AnnData(sparse.csr_matrix(counts, dtype=np.float32))
    adata.obs_names = ["".join(rng.choice([*"ACGT"], 16)) + "-1" for _ in range(N_CELLS)]
    adata.var_names = [f"RPL{number}" for number in range(N_GENES)]
    adata.obs["half"] = np.arange(N_CELLS) % 2
    return adata


def fit_groups(adata, **options):
    """Return the gene probabilities of the closed-form fit, which reads counts like every fit."""
    st.tl.fit_groups(adata, "half", **options)
    return adata.varm["topics"].to_numpy()


def normalize_counts(adata, log=True):
    sc.pp.normalize_total(adata, target_sum=1e3)
    if log:
        sc.pp.log1p(adata)


def follow_hint(call, adata, **options):
    """Apply the hint in the call's error once, and return the result of calling again."""
    with pytest.raises(ValueError, match=r"pass|set|use|omit") as error:
        call(adata, **options)
    message = str(error.value)
    if "adata.T" in message:
        return call(adata.T, **options)
    if "adata.raw.to_adata()" in message:
        return call(adata.raw.to_adata())
    hint = re.split(r"(?:integers|fractional counts|does): ", message)[1].split(". ")[0]
    for omitted in re.findall(r"(?:instead of|omit) (layer|use_raw)", hint):
        options.pop(omitted, None)
    if hint.startswith("omit"):
        options.pop("use_raw", None)
    if hint.startswith("set "):
        exec(hint[4:].rstrip("."), {"adata": adata, "anndata": ad})
    else:
        options |= {name: eval(value) for name, value in re.findall(r"(\w+)=('\w+'|True)", hint)}
    return call(adata, **options)


def store_copy(adata, location):
    if location == "raw":
        adata.raw = adata.copy()
    else:
        adata.layers[location] = adata.X.copy()


@pytest.mark.parametrize("fractional", [False, True])
@pytest.mark.parametrize("location", ["counts", "umi", "raw"])
@pytest.mark.parametrize(
    "options", [{}, {"allow_fractional": True}, {"layer": "logs"}, {"layer": "missing"}]
)
def test_hint_leads_a_fit_from_log_values_to_the_counts(fractional, location, options):
    adata = create_adata(fractional)
    expected = fit_groups(adata[:, 10:].copy(), allow_fractional=True)
    store_copy(adata, location)
    normalize_counts(adata)
    # Without all genes, the totals no longer show the normalisation; nor does uns, from R.
    adata = adata[:, 10:].copy()
    del adata.uns["log1p"]
    store_copy(adata, "logs")
    assert_allclose(follow_hint(fit_groups, adata, **options), expected)


@pytest.mark.parametrize("options", [{"use_raw": True}, {"layer": "logs"}])
def test_hint_leads_back_to_x(options):
    adata, logs = create_adata(), create_adata()
    normalize_counts(logs)
    adata.raw, adata.layers["logs"] = logs, logs.X
    assert_allclose(follow_hint(fit_groups, adata, **options), fit_groups(create_adata()))


@pytest.mark.parametrize(("fractional", "log"), [(False, True), (True, False), (True, True)])
@pytest.mark.parametrize("location", ["counts", "raw"])
@pytest.mark.parametrize("getter", [st.get.loglik, lambda a: st.get.compare_fits(a)["deviance"]])
def test_hint_leads_a_getter_to_the_fitted_counts(fractional, log, location, getter):
    adata = create_adata(fractional)
    fit_groups(adata, allow_fractional=fractional)
    expected = getter(adata)
    store_copy(adata, location)
    normalize_counts(adata, log)
    assert_allclose(follow_hint(getter, adata), expected)


@pytest.mark.parametrize("subset", [np.s_[:, :], np.s_[5:, :], np.s_[:, 5:], np.s_[5:, 5:]])
def test_changed_counts_raise_after_any_subsetting(subset):
    adata = create_adata()
    fit_groups(adata)
    adata = adata[subset].copy()
    assert np.isfinite(st.get.loglik(adata)).all()
    adata.X = adata.X[::-1]
    with pytest.raises(ValueError, match="no longer holds the counts that were fitted"):
        st.get.loglik(adata)


def test_uns_log1p_reveals_logs_of_fractional_counts():
    adata = create_adata(fractional=True)
    sc.pp.log1p(adata)
    assert "log-normalised" in st.pp.check_counts(adata, allow_fractional=True).problem


def test_log_values_in_later_cells_of_a_concat_are_reported():
    logs = create_adata()
    normalize_counts(logs)
    joined = ad.concat([*[create_adata()] * 6, logs], index_unique="-")
    assert "log-normalised" in st.pp.check_counts(joined, allow_fractional=True).problem


@pytest.mark.parametrize("informative_names", ["both", "cells", "genes", "ids"])
def test_transposed_matrix_raises_with_hint(informative_names):
    adata = create_adata()
    if informative_names == "cells":
        adata.var_names = np.arange(N_GENES).astype(str)
    elif informative_names != "both":
        adata.obs_names = [f"well{number}" for number in range(N_CELLS)]
    if informative_names == "ids":
        adata.var_names = [f"ENSMUSG{number:011}" for number in range(N_GENES)]
    adata.var["half"] = np.arange(N_GENES) % 2
    assert_allclose(follow_hint(fit_groups, adata.T), fit_groups(create_adata()))


def test_cells_named_after_perturbed_genes_are_not_a_transpose():
    adata = create_adata()
    adata.obs_names = adata.var_names[:N_CELLS]
    assert st.pp.check_counts(adata).ok


@pytest.mark.parametrize("column", ["feature_types", "Type", None])
def test_antibodies_and_tags_are_excluded_unless_selected(column, caplog):
    genes = create_adata()
    tags = ad.AnnData(genes.X[:, :3] * 50, genes.obs[[]])
    tags.var_names = ["CD3_TotalSeqB", "HTO_1", "Hashtag2"]
    adata = ad.concat([genes, tags], axis=1, merge="first")
    if column is not None:
        adata.var_names = [*genes.var_names, "CD3", "a", "b"]
        feature_types = ["Antibody Capture", "Multiplexing Capture", "CRISPR Guide Capture"]
        adata.var[column] = pd.Categorical(["Gene Expression"] * N_GENES + feature_types)
    with caplog.at_level(logging.INFO, "sctopics"):
        assert_allclose(fit_groups(adata)[:N_GENES], fit_groups(genes))
    assert "Excluding 3 features" in caplog.text
    gene_indices = np.arange(adata.n_vars)
    assert not fit_groups(adata, mask_var=gene_indices > 20)[N_GENES:].any()
    assert fit_groups(adata, mask_var=gene_indices >= 0)[N_GENES:].all()
    assert fit_groups(adata, mask_var=gene_indices >= N_GENES)[N_GENES:].all()


def test_biotypes_are_not_feature_types():
    adata = create_adata()
    adata.var["feature_type"] = ["protein_coding", "lncRNA"] * (N_GENES // 2)
    assert_allclose(fit_groups(adata), fit_groups(create_adata()))


@pytest.mark.parametrize("allow_fractional", [False, True])
@pytest.mark.parametrize("digits", [None, 5])
def test_counts_recovered_from_logs_are_accepted(digits, allow_fractional):
    adata = create_adata()
    totals = np.asarray(adata.X.sum(axis=1))
    normalize_counts(adata)
    logs = adata.X.toarray() if digits is None else adata.X.toarray().round(digits)
    adata.X = np.expm1(logs) * totals / 1e3
    assert (adata.X.round() != adata.X).any()
    actual = fit_groups(adata, allow_fractional=allow_fractional)
    assert_allclose(actual, fit_groups(create_adata()), rtol=1e-4 if allow_fractional else 1e-12)


@pytest.mark.parametrize(
    "shared_identifier", ["in raw", "in adata", "ids", "zeros", "suffixes", "numbers"]
)
def test_raw_is_matched_by_other_identifiers(shared_identifier):
    adata = create_adata()
    genes = np.s_[:] if shared_identifier == "zeros" else np.s_[50:5:-1]
    expected, raw = fit_groups(adata[:, genes].copy()), adata.copy()
    raw.var_names = [f"ENSG{number:011}" for number in range(N_GENES)]
    if shared_identifier == "in raw":
        raw.var["symbol"] = adata.var_names
    elif shared_identifier == "in adata":
        adata.var["id"] = raw.var_names
    elif shared_identifier in ("ids", "numbers"):
        adata.var["id"] = raw.var["id"] = [f"id{number}" for number in range(N_GENES)]
    elif shared_identifier == "suffixes":
        raw.var_names = adata.var_names = ["x" if n in (7, 9) else f"g{n}" for n in range(N_GENES)]
        adata.var_names_make_unique()
    if shared_identifier == "numbers":
        raw.var_names = np.arange(N_GENES).astype(str)
    adata.raw = raw
    normalize_counts(adata)
    adata = adata[:, genes].copy()
    if shared_identifier == "numbers":
        adata.var_names = np.arange(adata.n_vars).astype(str)
    assert_allclose(fit_groups(adata, use_raw=True), expected)


@pytest.mark.parametrize("options", [{}, {"use_raw": True}])
@pytest.mark.parametrize("genes", [np.s_[::-1], np.s_[5:]])
def test_raw_is_not_matched_by_position_without_evidence(genes, options):
    adata = create_adata()
    adata.var_names = np.arange(N_GENES).astype(str)
    adata.raw = adata.copy()
    normalize_counts(adata)
    adata = adata[:, genes].copy()
    adata.var_names = np.arange(adata.n_vars).astype(str)
    assert_allclose(follow_hint(fit_groups, adata, **options), fit_groups(create_adata()))


@pytest.mark.parametrize("call", [fit_groups, st.get.summary, st.pp.check_counts])
def test_mudata_error_suggests_the_rna_modality(call):
    with pytest.raises(TypeError, match=r'mdata\["rna"\]'):
        call(SimpleNamespace(mod={"prot": create_adata(), "rna": create_adata()}))


def test_held_out_counts_are_scored_at_their_own_depth():
    adata = create_adata()
    st.pp.split_counts(adata)
    probabilities = fit_groups(adata, layer="train").T[adata.obs["half"]]
    test = adata.layers["test"].toarray()
    rates = np.maximum(probabilities, 1e-30) * test.sum(axis=1, keepdims=True)
    terms = test * np.log(np.where(test > 0, test / rates, 1))
    assert_allclose(st.get.deviance(adata, layer="test"), 2 * terms.sum(axis=1), rtol=1e-6)
