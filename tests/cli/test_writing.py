"""The .h5ad and CSV files that the command writes."""

import csv

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies

from sctopics._cli._csv_writing import write_csv
from sctopics._cli._h5ad_writing import sanitize_for_h5ad, write_h5ad


def test_unserializable_elements_are_sanitized(tmp_path):
    counts, genes = np.eye(3), ["a", "b", "c"]
    adata = ad.AnnData(counts, var=pd.DataFrame(index=genes))
    adata.raw = ad.AnnData(counts, var=pd.DataFrame({"_index": genes}, ["0", "1", "2"]))
    adata.obs["T/B"], adata.obs["T_B"], adata.obs["mixed"] = 1, 2, [1, "a", None]
    adata.var["_index"], adata.var["name"], adata.var.index.name = 3, "other", "name"
    adata.layers["a/b"] = counts
    adata.uns["nested"] = {"x/y": 4, "mixed": np.array([1, "a"], object)}
    adata.uns["accessor"] = ad.acc.A.obs["T_B"]
    with pytest.warns(UserWarning, match="T/B in obs is now T_B_"):
        assert sanitize_for_h5ad(adata)["obs"] == {"T/B": "T_B_"}
    write_h5ad(adata, tmp_path / "out.h5ad")
    saved = ad.read_h5ad(tmp_path / "out.h5ad")
    assert saved.obs.iloc[0].to_dict() == {"T_B_": 1, "T_B": 2, "mixed": "1"}
    assert saved.obs["mixed"].isna().sum() == 1
    assert list(saved.raw.var_names) == list(saved.var_names) == genes
    assert (saved.uns["nested"]["x_y"], list(saved.uns["nested"]["mixed"])) == (4, ["1", "a"])
    assert saved.uns["accessor"] == adata.uns["accessor"]
    np.testing.assert_array_equal(saved.layers["a_b"], counts)


@given(strategies.lists(strategies.text("=+-@\t\r\n ,\"'aé1", min_size=1), min_size=1, unique=True))
def test_csv_escapes_formulas_and_preserves_numbers(tmp_path_factory, names):
    path = tmp_path_factory.mktemp("tables") / "table.csv"
    write_csv(pd.DataFrame({names[0]: names, "kind": pd.Categorical(names), "z": -1.5}), path)
    with path.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    for name, (*text_fields, number) in zip(names, rows, strict=True):
        assert number == "-1.5"
        for field in text_fields:
            assert field in (name, f"'{name}")
            assert not field.lstrip().startswith(tuple("=+-@"))
    assert header[0] == rows[0][0]
