import gzip

import anndata as ad
import numpy as np
import pandas as pd
import pytest

from sctopics._input._gene_sets import match_gene_sets

SYMBOLS = ["CD3D", "CD3E", "CD4", "CD19", "MS4A1", "TP53", "PAX5"]
ENTREZ_IDS = [915, 916, 920, 930, 931, 7157, 5079]
UNWEIGHTED = {"T cell": {0: 1, 1: 1, 2: 1}, "B": {3: 1, 4: 1}}
WEIGHTED = {"T cell": {0: 0.5, 1: -1}, "B": {3: 2}}
GMT = "T cell\tna\tCD3D\tCD3E\tCD4\nB\thttp://x.org/B\tCD19\tMS4A1\n"
COLUMNS = "T cell\tB\nCD3D\tCD19\nCD3E\tMS4A1\nCD4\t\n"
LONG = "source,target,weight\nT cell,CD3D,0.5\nT cell,CD3E,-1\nB,CD19,2\n"


def match_weights(gene_sets, var_names=SYMBOLS, **options):
    """Return {set name: {gene index: weight}}."""
    var = pd.DataFrame({"entrez_id": np.array(ENTREZ_IDS, float)}, var_names)
    matched = match_gene_sets(ad.AnnData(var=var), gene_sets, **options)
    return {name: dict(zip(*gene_set, strict=True)) for name, gene_set in matched.items()}


@pytest.mark.parametrize(
    ("filename", "text", "expected"),
    [
        ("sets.gmt", GMT, UNWEIGHTED),
        ("sets.gmt.gz", GMT, UNWEIGHTED),
        ("enrichr.txt", GMT, UNWEIGHTED),
        ("comments.gmt", f"\n# version 2\n{GMT}\t\t\n", UNWEIGHTED),
        ("quote.gmt", GMT.replace("\tna", '\t"5 prime'), UNWEIGHTED),
        ("no_description.gmt", "T cell\tCD3D\tCD3E\tCD4\nB\tCD19\tMS4A1\n", UNWEIGHTED),
        ("no_description.txt", "B\tCD19\tMS4A1\nT cell\tCD3D\tCD3E\tCD4\n", UNWEIGHTED),
        ("entrez.gmt", "T cell\t\t915\t916\t920\nB\tx\t930\t931\n", UNWEIGHTED),
        ("regulons.txt", "TP53\t\tCD4\nPAX5\t\tCD19\n", {"TP53": {2: 1}, "PAX5": {3: 1}}),
        ("regulons.gmt", "TP53\tTP53\tCD4\n", {"TP53": {2: 1}}),
        ("weights.gmt", 'T cell\t\tCD3D,0.5\t"CD3E,-1.0"\t\nB\tCD19,2e0\n', WEIGHTED),
        ("columns.tsv", COLUMNS, UNWEIGHTED),
        ("columns.csv", COLUMNS.replace("\t", ";"), UNWEIGHTED),
        ("from_r.csv", '"","T cell","B"\n"1",915,930\n"2",916,931\n"3",920,NA\n', UNWEIGHTED),
        ("from_r.txt", "T cell\tB\n1\tCD3D\tCD19\n2\tCD3E\tMS4A1\n3\tCD4\tNA\n", UNWEIGHTED),
        ("one_column.txt", "B\nCD19\nMS4A1\n", {"B": UNWEIGHTED["B"]}),
        ("one_column.csv", "B\nCD19\nMS4A1\n", {"B": UNWEIGHTED["B"]}),
        ("sets.gmx", COLUMNS.replace("B\n", "B\nna\tna\n", 1), UNWEIGHTED),
        ("long.csv", LONG, WEIGHTED),
        ("long.csv", LONG.replace(",", ";").replace(".", ","), WEIGHTED),
        ("long.tsv", LONG.replace(",", "\t").replace("weight", "mor"), WEIGHTED),
    ],
)
@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_file_formats(tmp_path, filename, text, expected, newline, encoding):
    content = text.replace("\n", newline).encode(encoding)
    (tmp_path / filename).write_bytes(gzip.compress(content) if ".gz" in filename else content)
    assert match_weights(tmp_path / filename) == expected


def test_in_memory_formats():
    columns = pd.DataFrame({"T cell": [915, 916, 920], "B": [930, 931, np.nan]})
    assert match_weights(columns) == match_weights(dict(columns.items())) == UNWEIGHTED
    network = pd.DataFrame({"source": ["T cell", "T cell", "B"], "target": [915, 916, 930]})
    assert match_weights(network.assign(mor=[0.5, -1, 2])) == WEIGHTED
    assert match_weights(network.assign(mor=[1, -1, 1], weight=[0.5, 1, 2])) == WEIGHTED
    assert match_weights(network.assign(mor=[1, -1, 1], weight=[0.5, -1, 2])) == WEIGHTED


@pytest.mark.parametrize(
    ("filename", "text", "message"),
    [
        ("sets.gmt", "a,-,CD3D,CD3E", "Line 1 .* has no tabs.*accepts"),
        ("sets.gmt", "a\t-\tCD3D\n\n\t-\tCD4", "Line 3 .* has no name"),
        ("sets.gmt", "a\t-\tCD3D\na\t-\tCD4", "Line 2 .* second set"),
        ("sets.gmt", "", "no set"),
        ("sets.xlsx", "", r"format \.xlsx.*accepts"),
        ("sets.csv", "tf,gene\nTP53,CD3D\nTP53,CD4", "'source'.*column 'tf' repeat.*accepts"),
        ("sets.csv", "gene,MP1\nCD3D,0.5\nCD4,0.25", "'MP1' has numbers"),
        ("sets.csv", "name,gene1,gene2\nT,CD3D,CD4\nB,CD19,MS4A1", "first column has none"),
        ("sets.tsv", f"My sets\n{COLUMNS}", "more fields than its header"),
        ("sets.tsv", "CD3D\tCD19\nCD3E\tMS4A1", "column names are genes"),
        ("sets.csv", LONG.replace("0.5", "high"), "got 'high' for 'CD3D'"),
    ],
)
def test_invalid_file_error_names_the_cause(tmp_path, filename, text, message):
    (tmp_path / filename).write_text(text)
    with pytest.raises(ValueError, match=message):
        match_weights(tmp_path / filename)


def test_ambiguous_spelling_is_excluded_with_a_warning():
    with pytest.warns(UserWarning, match="'DL' of gene_sets match several"):
        actual = match_weights({"a": ["DL", "Dl", "cd4"], "b": ["CD4"]}, ["dl", "Dl", *SYMBOLS[2:]])
    assert actual == {"a": {1: 1, 2: 1}, "b": {2: 1}}


def test_two_genomes_are_rejected_unless_the_mask_selects_one():
    var_names = [f"GRCh38_{symbol}" for symbol in SYMBOLS[:6]] + ["mm10___Cd4"]
    with pytest.raises(ValueError, match="prefixes of several genomes"):
        match_weights({"a": ["CD4"]}, var_names)
    assert match_weights({"a": ["CD4"]}, var_names, mask=np.arange(7) < 6) == {"a": {2: 1}}


@pytest.mark.parametrize("convert", [dict, pd.DataFrame])
def test_sets_may_mix_symbols_and_ids(convert):
    var = pd.DataFrame(
        {"gene_ids": [f"ENSG{gene:011}" for gene in range(6)], "entrez": range(920, 926)},
        ["CD4", "CD8A", "LYZ", "NKG7", "MS4A1", "GNLY"],
    )
    gene_sets = {"a": ["ENSG00000000000.7", "921", "absent"], "b": ["LYZ", "Nkg7", "MS4A1"]}
    actual = match_gene_sets(ad.AnnData(var=var), convert(gene_sets))
    assert [list(genes) for genes, _ in actual.values()] == [[0, 1], [2, 3, 4]]


def test_long_table_with_other_column_names_is_not_read_as_one_set_per_column():
    with pytest.raises(ValueError, match="'gene' names a column of genes"):
        match_weights(pd.DataFrame({"gene": ["CD3D", "CD19"], "cell_type": ["T", "B"]}))


def test_repeated_set_name_in_a_series_keeps_all_genes():
    assert match_weights(pd.Series([["CD3D"], ["CD4"]], ["T", "T"])) == {"T": {0: 1, 2: 1}}
