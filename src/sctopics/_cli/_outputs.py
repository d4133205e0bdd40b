"""The files that a run writes."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from anndata import AnnData

from .. import get, pl
from .._store import list_fit_keys, read_fit
from ..pl._default_columns import find_default_groupings
from ._csv_writing import write_csv
from ._h5ad_writing import write_h5ad
from ._reading import is_on_disk
from ._terminal import print_escaped

#: If topics.h5ad has several fits, this entry of uns tells --project which one the run added.
RUN_KEY = "sctopics_command"


def list_file_names(options: Namespace) -> list[str]:
    """Return the names of the files that a run with `options` writes, if all steps succeed."""
    tests = ["expression", "abundance"] if options.condition else ["expression"]
    tables = ["top_genes.csv", *(f"differential_{test}.csv" for test in tests)]
    return ["topics.h5ad", "report.html", "programs.h5ad", *tables, "structure.png", "volcano.png"]


def write_results(
    adata: AnnData, options: Namespace, tests: dict[str, bool], title: str, directory: Path
) -> list[str]:
    """Write the fit and the `tests` that this run completed, and return the file names."""
    import matplotlib.pyplot as plt

    key = options.key_added
    gene_arguments = {"key": key, "gene_symbols": options.gene_symbols}
    if len(list_fit_keys(adata)) > 1:
        adata.uns[RUN_KEY] = {"key_added": key}
    if is_on_disk(adata):
        print_escaped(f"\nThe counts are large and stay in {options.input}: topics.h5ad has none.")
    write_h5ad(get.without_counts(adata) if is_on_disk(adata) else adata, directory / "topics.h5ad")
    write_h5ad(get.programs(adata, key=key), directory / "programs.h5ad")
    write_csv(get.top_genes(adata, **gene_arguments), directory / "top_genes.csv")
    if tests.get("abundance"):
        table = get.differential_abundance(adata, key=key)
        write_csv(table, directory / "differential_abundance.csv")

    def save_plot(plot: Any, file_name: str) -> None:
        try:
            plot.figure.savefig(directory / file_name, dpi=150)
        finally:
            plt.close(plot.figure)

    plt.switch_backend("agg")
    groupby = options.groupby or next(
        iter(find_default_groupings(adata, read_fit(adata, key))), None
    )
    save_plot(pl.structure(adata, groupby, key=key, show=False), "structure.png")
    if tests.get("expression"):
        table = get.differential_expression(adata, **gene_arguments)
        write_csv(table, directory / "differential_expression.csv")
        save_plot(pl.volcano(adata, **gene_arguments, show=False), "volcano.png")
    columns = {"groupby": options.groupby, "sample_key": options.sample_key}
    pl.report(adata, directory / "report.html", title=title, **columns, **gene_arguments)
    return [name for name in list_file_names(options) if (directory / name).exists()]
