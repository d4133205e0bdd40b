"""The sorted blood cells of fastTopics' vignettes."""

from os import PathLike
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._arguments import check_choice, import_extra
from .._docstrings import fill_docstring

# fastTopics 0.7-37 in CRAN's GitHub mirror. The checksum is from the file MD5 of that commit.
_URL = (
    "https://raw.githubusercontent.com/cran/fastTopics/"
    "11bd7509cf6838621139114e7f5c2efe2d8c7ab1/data/pbmc_facs.RData"
)
_CHECKSUM = "md5:773bf8fb6195b02fb3fd939586968e00"
#: Unused R classes in the file. They are read as plain lists, because rdata would warn.
_UNUSED_R_CLASSES = ("multinom_topic_model_fit", "poisson_nmf_fit", "topic_model_de_analysis")


@fill_docstring
def pbmc_facs(
    *, split: Literal["train", "test"] = "train", cache_dir: str | PathLike[str] | None = None
) -> AnnData:
    """Return UMI counts of 16,791 genes in 3,774 sorted blood cells (Zheng et al. 2017).

    This is the selection that fastTopics ships (BSD 2-Clause licence). Its file is downloaded
    on the first call, and checked against its checksum on every call. Reading it needs the
    ``datasets`` extra.

    Parameters
    ----------
    split
        ``"test"`` gives the held-out cells of the same study instead, with the same genes.
    cache_dir
        The download directory. By default, the directory ``sctopics`` in the user's cache.

    $returns.adata
        ``X``
            The counts, as a float32 CSR matrix. Genes are named by their Ensembl ids.
        ``obs["celltype"]``, ``obs["subpop"]``
            The study's ten sorted populations, and five broader ones.
        ``var["symbol"]``
            Gene symbols, some of which repeat.

    $examples.import
    >>> adata = st.datasets.pbmc_facs()  # doctest: +SKIP
    """
    import pooch

    check_choice("split", split, ("train", "test"))
    rdata = import_extra("rdata", "datasets")
    directory = pooch.os_cache("sctopics") if cache_dir is None else cache_dir
    try:
        path = pooch.retrieve(_URL, _CHECKSUM, fname="pbmc_facs.RData", path=directory)
    except OSError as error:
        raise OSError(
            f"Could not download {_URL} into {directory}: {error}. Copy the file into that "
            "directory manually, or use datasets.pbmc68k_counts(), which needs no download."
        ) from error
    constructors = {
        **rdata.conversion.DEFAULT_CLASS_MAP,
        "dgCMatrix": lambda matrix, _: matrix,
        **dict.fromkeys(_UNUSED_R_CLASSES, lambda items, _: items),
    }
    r_objects = rdata.read_rda(path, constructor_dict=constructors, default_encoding="utf-8")
    parts, suffix = r_objects["pbmc_facs"], "_test" if split == "test" else ""
    return _convert_to_anndata(parts[f"counts{suffix}"], parts[f"samples{suffix}"], parts["genes"])


def _convert_to_anndata(counts: Any, samples: pd.DataFrame, genes: pd.DataFrame) -> AnnData:
    matrix = sparse.csc_matrix((counts.x, counts.i, counts.p), tuple(counts.Dim), np.float32)
    cell_names, gene_names = (pd.Index(names.tolist(), dtype=object) for names in counts.Dimnames)
    labels = {
        name: pd.Categorical(samples[name].to_numpy(object)) for name in ("celltype", "subpop")
    }
    return AnnData(
        matrix.tocsr(),
        obs=pd.DataFrame(labels, index=cell_names),
        var=pd.DataFrame({"symbol": genes["symbol"].to_numpy(object)}, gene_names, dtype=object),
    )
