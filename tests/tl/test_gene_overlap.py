import anndata as ad
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sctopics as st
from tests.helpers.stored_fits import assert_raises_without_writing, simulate_fitted_adata


def format_names(template):
    return [template.format(index) for index in range(80)]


@pytest.fixture(scope="module")
def reference():
    adata = simulate_fitted_adata(30, 80, 3, eta=0.5, size=2000)
    reference = ad.AnnData(adata.X, var=pd.DataFrame(index=format_names("HLA-D{}")))
    probabilities = adata.varm["truth"].to_numpy()
    st.tl.add_fit(reference, adata.obsm["truth"].to_numpy(), gene_probabilities=probabilities)
    return reference


def create_query(reference, template, **columns):
    return ad.AnnData(reference.X, var=pd.DataFrame(columns, index=format_names(template)))


@pytest.mark.parametrize("template", ["HLA.D{}", "Hla-d{}", "GRCh38_HLA-D{}", "ENSG{:011}"])
def test_projection_is_independent_of_gene_name_spelling(reference, template):
    columns = {"symbol": reference.var_names} if template.startswith("ENSG") else {}
    query = create_query(reference, template, **columns)[:, ::-1].copy()
    st.tl.project(query, reference)
    expected = st.tl.project(reference, reference, copy=True)
    assert_allclose(query.obsm["topics"], expected.obsm["topics"], atol=1e-4)


def test_row_number_check_is_skipped_if_a_symbol_column_matched(reference):
    query = create_query(reference, "{}", symbol=reference.var_names[::-1])
    st.tl.project(query, reference)
    assert_allclose(query.varm["topics"], reference.varm["topics"][::-1])


def test_programs_indexed_by_ids_retain_their_symbols(reference):
    query, reference = create_query(reference, "HLA-D{}"), reference.copy()
    reference.var["feature_name"] = reference.var_names
    reference.var_names = format_names("ENSG{:011}")
    st.tl.project(query, st.get.programs(reference))
    assert query.uns["topics"]["params"]["n_shared_genes"] == 80


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("ENSG{:011}", "0 of the 80.*Ensembl ids and the other symbols.*same kind"),
        ("peak{}", "'peak0'.*'HLA-D0'.*species"),
    ],
)
def test_low_overlap_error_names_the_cause(reference, template, message):
    query = create_query(reference, template)
    assert_raises_without_writing(query, lambda adata: st.tl.project(adata, reference), message)
