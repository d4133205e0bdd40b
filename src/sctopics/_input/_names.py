"""Inferring feature types and the matrix's orientation from the names in obs and var."""

import re
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import format_names
from .._core.types import Mask
from .._store import read_var_column

#: The columns of var in which scanpy, muon, DropletUtils and others store each feature's type.
_TYPE_COLUMNS = ("feature_types", "feature_type", "feature.type", "type", "modality", "assay")
#: The values of those columns that denote genes.
_GENE_TYPES = ("gene expression", "gex", "rna", "mrna")
#: Names of antibodies and sample tags (BioLegend, 10x, BD Rhapsody, MULTI-seq), and substrings of
#: which each such name has one.
_TAG_PATTERN = (
    r"(?i).*totalseq.*|(hto|hashtag)[-_. ]?\d.*|cmo3\d\d|(adt|hto)[-_.].+|.+[-_.](adt|hto|prot)"
    r"|.+[-_.|](pabo|stabo)|.+ \(ab\)|sample[-_. ]?tag[-_. ]?\d.*|multi-?seq[-_.].+"
)
_TAG_SUBSTRINGS = (
    *("totalseq", "hto", "hashtag", "cmo3", "adt", "-prot", "_prot", ".prot"),
    *("pabo", "stabo", "ab)", "sample", "multiseq", "multi-seq"),
)

_BARCODE_PATTERN = r".*[ACGT]{12}.*"
_GENE_ID_PATTERN = r"ENS[A-Z]*G\d{6}.*|(FBgn|WBGene|AT\dG)\d{5}.*"
_PEAK_PATTERN = r"(chr)?\w{1,2}[:_-]\d{4,}[_-]\d{4,}"
#: Large gene families, which make up 6 to 10% of the symbols in human and mouse data.
_FAMILY_PATTERN = r"(?i)(M?RP[LS]|SLC|ZNF|ZFP|TMEM|CCDC|NDUF[A-Z]|PSM[A-Z]|EIF|RAB|USP)\d+[A-Z]?\d*"
_MAX_SAMPLE_NAMES = 1000


def detect_feature_types(adata: AnnData) -> tuple[pd.Series, Mask] | None:
    """Return each feature's type and the mask of genes, or None unless the types are mixed."""
    for column in adata.var.columns:
        if str(column).lower() in _TYPE_COLUMNS:
            types = read_var_column(adata, column).astype("string")
            has_gene_type = types.str.lower().isin(_GENE_TYPES).to_numpy(dtype=bool)
            # An outer join leaves genes without a type.
            is_gene = has_gene_type | types.isna().to_numpy()
            if has_gene_type.any() and not is_gene.all():
                return types, is_gene
    names = adata.var_names.astype(str).tolist()
    # Matching every name against the pattern would cost a tenth of a small fit.
    text, is_tag = " ".join(names).lower(), np.zeros(len(names), bool)
    for substring in filter(text.__contains__, _TAG_SUBSTRINGS):
        indices = [index for index, name in enumerate(names) if substring in name.lower()]
        is_tag[indices] = _match_pattern(_TAG_PATTERN, [names[index] for index in indices])
    if 0 < is_tag.sum() < len(names) / 2:
        return pd.Series(np.where(is_tag, "antibody or sample tag", "gene")), ~is_tag
    return None


def check_orientation(adata: AnnData) -> None:
    """Raise if the names show that the matrix is genes x cells."""
    row_kind, column_kind = _classify_names(adata.obs_names), _classify_names(adata.var_names)
    if row_kind != column_kind and (row_kind == "genes" or column_kind == "cells"):
        raise ValueError(
            f"adata looks transposed: its cells are named {format_names(adata.obs_names[:3])}, and "
            f"its genes {format_names(adata.var_names[:3])}. It must be cells x genes: pass "
            "adata.T. If it already is, rename the cells or genes, for example to numbers."
        )


def _classify_names(names: pd.Index) -> Literal["cells", "genes"] | None:
    sample = names[:: 1 + len(names) // _MAX_SAMPLE_NAMES].astype(str).tolist()
    if len(names) == 0:
        return None
    # 100 names suffice to test for a majority.
    subsample = sample[:: 1 + len(sample) // 100]
    if _match_pattern(_BARCODE_PATTERN, subsample).mean() > 0.5:
        return "cells"
    is_in_family = _match_pattern(_FAMILY_PATTERN, sample)
    has_symbols = is_in_family.sum() >= 5 and is_in_family.mean() > 0.02
    has_ids = _match_pattern(f"{_GENE_ID_PATTERN}|{_PEAK_PATTERN}", subsample).mean() > 0.5
    return "genes" if has_symbols or has_ids else None


def _match_pattern(pattern: str, names: list[str]) -> Mask:
    return np.fromiter(map(bool, map(re.compile(pattern).fullmatch, names)), bool, len(names))


def is_numbered(names: pd.Index) -> bool:
    """Test whether the names are consecutive row numbers from 0 or 1, like AnnData's defaults."""
    if len(names) == 0 or str(names[0]) not in ("0", "1"):
        return False
    return names.astype(str).tolist() == list(map(str, np.arange(len(names)) + int(names[0])))
