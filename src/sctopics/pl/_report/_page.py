"""Render the report's template, and write the file."""

import re
import warnings
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from anndata import AnnData
from jinja2 import Environment, PackageLoader, StrictUndefined

from ..._docstrings import fill_docstring
from ._cards import build_cards
from ._figures import draw_overview, use_report_style
from ._fit_warnings import collect_fit_warnings
from ._methods import describe_methods, format_params, get_versions
from ._report_data import ReportData


@fill_docstring
def report(
    adata: AnnData,
    path: str | PathLike[str],
    *,
    key: str = "topics",
    groupby: str | list[str] | None = None,
    sample_key: str | None = None,
    library_key: str | None = None,
    basis: str | None = None,
    along: str | None = None,
    gene_symbols: str | None = None,
    de_key: str | None = None,
    da_key: str | None = None,
    annotation_key: str | None = None,
    title: str | None = None,
) -> None:
    """Write one HTML file that shows a fit and its results, and works offline.

    It opens with the Structure plot, the choice of the number of topics and any warnings.
    Each topic has a card with its genes, distribution and tests. The page ends with the
    parameters and a methods paragraph. It reads no counts and runs no test: a result that `adata`
    lacks is omitted, and so is an outdated one, with a warning.

    Parameters
    ----------
    $adata.any_form
    path
        The file to write. An existing file is replaced atomically.
    $key
    groupby
        Columns of ``obs`` to group the cells by. By default up to three: cell types or regions,
        the condition that was tested, and those that explain most of the topics' variance.
    sample_key
        The column of ``obs`` with each cell's sample: the replicates of a trend's band, and used
        to flag a topic that occurs in only one. By default that of differential abundance, or a
        column with a name such as ``sample`` or ``donor``.
    library_key
        The column of ``obs`` with each spot's section, as in :func:`spatial`.
    basis
        The key of ``obsm`` to show the cells in. By default the tissue, or else a UMAP or t-SNE.
    along
        A numeric column of ``obs`` to draw the topics along. By default one with a name such as
        ``time``, ``pseudotime`` or ``dose``.
    gene_symbols
        A column of ``var`` to name genes by. By default it is found if the genes' names are ids.
    de_key, da_key, annotation_key
        The ``key_added`` of differential expression, differential abundance and the scores of gene
        sets, if they were given one.
    title
        The page's heading.

    $examples.counts
    >>> st.tl.fit_topics(adata, 3)
    >>> st.pl.report(adata, "report.html")
    """
    # Resolve a symbolic link, so that its target is replaced.
    path = Path(path).expanduser().resolve()
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"path must name a file in an existing directory, got {str(path)!r}.")
    data = ReportData(
        adata,
        key=key,
        groupby=groupby,
        sample_key=sample_key,
        library_key=library_key,
        basis=basis,
        along=along,
        gene_symbols=gene_symbols,
        de_key=de_key,
        da_key=da_key,
        annotation_key=annotation_key,
    )
    with TemporaryDirectory(dir=path.parent) as staging_directory:
        staged_path = Path(staging_directory, path.name)
        staged_path.write_text(_render_page(data, title or "Topic model"), "utf-8", "replace")
        staged_path.replace(path)


def _render_page(data: ReportData, title: str) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": _format_percent, "count": "{:,}".format}
    with use_report_style(), warnings.catch_warnings():
        # Readers raise stored warnings again, and the page already shows them.
        for message in data.stored_warnings:
            warnings.filterwarnings("ignore", re.escape(message))
        return environment.get_template("page.html").render(
            title=title,
            data=data,
            overview=draw_overview(data),
            cards=build_cards(data),
            fit_warnings=list(collect_fit_warnings(data)),
            methods=describe_methods(data),
            settings=format_params(data) | {"Versions that wrote this page": get_versions()},
        )


def _format_percent(fraction: float) -> str:
    return "<0.1%" if 0 < fraction < 0.001 else f"{fraction:.{int(fraction < 0.095)}%}"
