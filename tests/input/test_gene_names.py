import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as hs

from sctopics._input._gene_names import explain_name_mismatch, match_gene_names

SYMBOLS = ["CD4", "HLA-DRA", "7SK", "Y_RNA", "TBCE", "TBCE-1", "l(2)gl"]
ENSEMBL_IDS = [f"ENSG{index:011}" for index in range(7)]
ENTREZ_IDS = [920, 3122, 125050, 6090, 6905, 100507436, 33156]


def match_indices(query, target, **options):
    query, target = (pd.Index(side) if isinstance(side, list) else side for side in (query, target))
    return match_gene_names(query, target, **options).get_unique_indices().tolist()


@pytest.mark.parametrize(
    "names",
    [
        ["CD4", "HLA.DRA", "X7SK", "Y_RNA", "TBCE", "TBCE.1", "l.2.gl"],
        [symbol.replace("_", "-") for symbol in SYMBOLS],
        [symbol.capitalize() for symbol in SYMBOLS],
        [f" {symbol} " for symbol in SYMBOLS],
        [f"GRCh38_{symbol}" for symbol in SYMBOLS],
        [f"mm10___{symbol.capitalize()}" for symbol in SYMBOLS],
        [f"GRCh38-2020-A-{symbol}" for symbol in SYMBOLS],
        [f"{gene_id}.12" for gene_id in ENSEMBL_IDS],
        ENTREZ_IDS,
        [float(gene_id) for gene_id in ENTREZ_IDS],
        [f"{gene_id}.0" for gene_id in ENTREZ_IDS],
        [f"X{gene_id}" for gene_id in ENTREZ_IDS],
    ],
)
@pytest.mark.parametrize("entrez_dtype", [int, float, str, "Int64", "category"])
def test_spellings_match_in_both_directions(names, entrez_dtype):
    var = pd.DataFrame({"symbol": SYMBOLS, "entrez": ENTREZ_IDS}, ENSEMBL_IDS)
    var = var.astype({"entrez": entrez_dtype})
    assert match_indices(names[::-1], var) == match_indices(var, names[::-1]) == [*range(7)][::-1]


@given(hs.lists(hs.text("aA1.-X_", min_size=1, max_size=3), unique=True), hs.data())
def test_exact_matches_take_precedence_and_matching_is_symmetric(names, data):
    query, target = (data.draw(hs.permutations(names))[: 1 + len(names) // 2] for _ in range(2))
    forward, backward = match_indices(query, target), match_indices(target, query)
    for index, name in enumerate(query):
        if name in target:
            assert target[forward[index]] == name
        if forward[index] >= 0:
            assert backward[forward[index]] == index


def test_ambiguous_and_repeated_names_have_no_unique_index():
    matches = match_gene_names(pd.Index(["DL", "a", "b", "b"]), pd.Index(["dl", "Dl", *"aab"]))
    assert matches.is_ambiguous.tolist() == [True, False, False, False]
    assert matches.query_codes.tolist() == [-1, 2, 4, 4]
    assert matches.target_codes.tolist() == [-1, -1, 2, 2, 4]
    assert matches.get_unique_indices().tolist() == [-1] * 4


def test_missing_identifiers_do_not_match_each_other():
    query = pd.DataFrame({"entrez": [920, np.nan, 915]}, ["a", "b", "c"])
    assert match_indices(query, query.set_axis(["x", "y", "z"])) == [0, -1, 2]


def test_two_genomes_are_ambiguous_unless_masked_or_identified_by_ensembl_id():
    var = pd.DataFrame(
        {"gene_ids": ["GRCh38_ENSG01", "mm10___ENSMUSG01"]}, ["GRCh38_CD4", "mm10___Cd4"]
    )
    assert match_indices(["CD4"], var) == [-1]
    assert "'GRCh38', 'mm10'" in explain_name_mismatch(pd.Index(["CD4"]), var, "a", "b")
    assert match_indices(["CD4"], var, target_mask=np.array([False, True])) == [1]
    assert match_indices(["ENSMUSG01"], var) == match_indices(["mm10___Cd4"], var) == [1]
    assert match_indices(["mm10---Cd4", "GRCh38-CD4"], var) == [1, 0]


def test_genome_column_identifies_a_custom_prefix():
    var = pd.DataFrame({"genome": "Sscrofa11.1"}, ["Sscrofa11.1_CD4", "Sscrofa11.1_LYZ"])
    assert match_indices(["LYZ"], var) == [1]


def test_row_numbers_and_statistics_do_not_match_entrez_ids():
    var = pd.DataFrame({"n_cells": np.arange(1000) + 900}, np.arange(1000).astype(str))
    assert match_indices([915, 920, 3122], var) == [-1, -1, -1]
    message = explain_name_mismatch(pd.Index([3122]), var, "a", "b")
    assert "Entrez ids and the other row numbers" in message


def test_identifier_columns_take_precedence_over_row_numbers():
    var = pd.DataFrame({"symbol": ["a", "b", "c"]}, ["0", "1", "2"])
    assert match_indices(var, var.assign(symbol=["c", "a", "z"])) == [1, -1, 0]
