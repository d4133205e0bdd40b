"""Export of the topics without cell-level data."""

from anndata import AnnData

from .._docstrings import fill_docstring
from .._input._gene_names import find_symbol_column
from .._store import build_programs_adata, check_anndata, get_gene_labels, read_programs


@fill_docstring
def programs(adata: AnnData, *, key: str = "topics", gene_symbols: str | None = None) -> AnnData:
    """Return the topics as a small AnnData without data on any cell, donor or batch.

    :func:`sctopics.tl.project` takes it in place of the whole fit, also after saving it, or
    after subsetting its topics or genes.

    Parameters
    ----------
    $adata, $key, $gene_symbols

    $returns.adata
        Topics x genes, with the gene probabilities in ``X``, in single precision. It has the
        genes that the model covers. ``obs_names`` are the topics' labels, and
        ``obs`` has their ``id``, ``colour`` and ``stability``. ``var``, ``varm`` and
        ``uns["programs"]`` hold the parameters for projection. If `var_names` are ids and the
        symbols are known, ``var["gene_symbol"]`` has those.

    $examples.fit
    >>> st.get.programs(adata).shape
    (4, 765)
    """
    check_anndata(adata)
    reference = read_programs(adata, key, "adata")
    result = build_programs_adata(reference, get_gene_labels(adata, gene_symbols))
    # Without the symbols, a reference indexed by ids could not match a query that has no ids.
    if gene_symbols is None and (column := find_symbol_column(adata)):
        symbols = get_gene_labels(adata, column)
        result.var["gene_symbol"] = symbols[reference.fit.gene_mask].to_numpy()
    return result
