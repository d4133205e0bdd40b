"""Every public function that reads counts or a fit, on inputs of many shapes, in seconds.

Only `tl.motif_enrichment` is left out, whose time is that of HOMER.
"""

import argparse
import io
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from pathlib import Path

import anndata as ad
import dask.array
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import sctopics as st

from .common import measure_extra_memory, measure_seconds, print_table
from .simulation import simulate_adata

type NamedCall = tuple[str, Callable[[], object]]


def iterate_inputs(directory: Path) -> Iterator[tuple[str, ad.AnnData, int]]:
    """Yield each input's name, its counts and its number of topics."""
    medium = simulate_adata(10_000, 15_000, 10)
    yield "small", simulate_adata(1000, 2000, 5, depth=800), 5
    yield "medium", medium.copy(), 10
    yield "2 topics", medium.copy(), 2
    yield "100 topics", medium[:1500].copy(), 100
    yield "dense", ad.AnnData(medium.X.toarray()), 10
    yield "CSC", ad.AnnData(medium.X.tocsc()), 10
    medium.write_h5ad(directory / "medium.h5ad")
    yield "backed", ad.read_h5ad(directory / "medium.h5ad", backed="r"), 10
    yield "Dask", ad.AnnData(dask.array.from_array(medium.X, (2000, -1), asarray=False)), 10
    yield "few cells", simulate_adata(100, 50_000, 3, depth=500_000), 3
    yield "panel", simulate_adata(200_000, 300, 10, depth=150), 10
    yield "peaks", simulate_adata(4000, 200_000, 10, depth=5000), 10


def render_plot(plot: Callable[..., object], *arguments: object) -> None:
    """Draw a plot and save it as a PNG."""
    plot(*arguments, show=False)
    plt.savefig(io.BytesIO(), format="png")
    plt.close("all")


def iterate_calls(adata: ad.AnnData, n_topics: int) -> Iterator[NamedCall]:
    """Yield the calls, each after the calls whose results it needs."""

    def bind_call(name: str, *arguments: object, **options: object) -> NamedCall:
        function = attrgetter(name)(st)
        if name.startswith("pl.") and name not in ("pl.volcano_interactive", "pl.report"):
            function = partial(render_plot, function)
        return name, partial(function, options.pop("data", adata), *arguments, **options)

    adata.obs["sample"] = pd.Categorical(np.arange(adata.n_obs) % 8)
    adata.obs["condition"] = pd.Categorical(np.arange(adata.n_obs) % 2)
    query = ad.read_h5ad(adata.filename, backed="r") if adata.isbacked else ad.AnnData(adata.X)
    yield bind_call("pp.check_counts")
    yield bind_call("pp.split_counts", data=query)
    yield bind_call("tl.fit_topics", n_topics)
    yield bind_call("tl.fit_poisson_nmf", init="topics")
    yield bind_call("tl.fit_lda", n_topics, key_added="lda")
    yield bind_call("tl.fit_groups", "sample", key_added="groups")
    yield bind_call("tl.add_fit", adata.obsm["topics"], key_added="added")
    yield bind_call("tl.select_n_topics", [1 + n_topics // 4, n_topics])
    yield bind_call("tl.project", adata, data=query)
    yield bind_call("tl.differential_expression")
    yield bind_call("tl.check_model")
    yield bind_call("tl.differential_abundance", "condition", sample_key="sample")
    yield bind_call("tl.to_poisson", key_added="nmf")
    yield bind_call("tl.to_multinomial", key="nmf", key_added="back")
    yield bind_call("tl.rename_topics", {"k1": "first"}, key="back")
    if n_topics > 2:
        yield bind_call("tl.merge_topics", ["k1", "k2"], key_added="merged")
    yield bind_call("tl.embed", "pca")
    gene_sets = {f"set {n}": adata.var_names[n::50][:100] for n in range(50)}
    yield bind_call("tl.annotate_topics", gene_sets)
    adata.obs["time"] = np.arange(adata.n_obs, dtype=float)
    adata.obsm["spatial"] = np.random.default_rng(0).random((adata.n_obs, 2))
    fits = {"one": adata, "other": query}
    required_arguments = {
        "get.compare_fits": [["topics", "lda"]],
        "pl.embedding": ["topics_pca"],
        "pl.loglik_vs_n_topics": [["topics", "groups"]],
        "pl.proportions": ["sample"],
        "pl.structure": ["sample"],
        "pl.trend": ["time"],
        "pl.report": [Path(tempfile.gettempdir(), "sctopics_benchmark.html")],
        "pl.volcano": ["k1"],
        "pl.volcano_interactive": ["k1"],
    }
    for module in ("get", "pl"):
        for name in (f"{module}.{name}" for name in getattr(st, module).__all__):
            options = {"genes": slice(100)} if name == "get.expected_counts" else {}
            options |= {"data": fits} if name.endswith("match_topics") else {}
            yield bind_call(name, *required_arguments.get(name, []), **options)
    if not adata.isbacked:
        yield bind_call("pp.filter_empty")


def measure_wide_memory() -> None:
    """Print the memory of a few iterations with 200,000 peaks and 100 topics."""
    adata = simulate_adata(2000, 200_000, 10, depth=5000)
    extra_bytes = measure_extra_memory(partial(st.tl.fit_topics, adata, 100, max_iter=2, tol=0))
    factor_bytes = 8 * sum(adata.shape) * 100
    byte_counts = {
        "CSR": 8 * adata.X.nnz,
        "both factors in float64": factor_bytes,
        "extra at the peak": extra_bytes,
    }
    print("GiB with 200,000 peaks and 100 topics")
    print_table([{name: size / 2**30 for name, size in byte_counts.items()}])


def main() -> None:
    """Print one column for each input."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="names of inputs; 'widest' is the memory test")
    selected, table = parser.parse_args().only, {}
    warnings.simplefilter("ignore")
    for _, call in iterate_calls(simulate_adata(300, 200, 3), 3):
        call()
    with tempfile.TemporaryDirectory() as directory:
        for name, adata, n_topics in iterate_inputs(Path(directory)):
            if name in selected or not selected:
                table[name] = {"million non-zeros": st.pp.check_counts(adata).n_nonzero / 1e6}
                for function, call in iterate_calls(adata, n_topics):
                    table[name][function] = measure_seconds(call)
                    print(f"{name}: {function} {table[name][function]:.2f}", file=sys.stderr)
    print(pd.DataFrame(table).to_string(float_format="{:.2f}".format, na_rep=""), end="\n\n")
    if "widest" in selected or not selected:
        measure_wide_memory()


if __name__ == "__main__":
    main()
