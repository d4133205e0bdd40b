"""Time and file size of every plot whose cost could grow with the cells, at 200,000 of them.

The time covers drawing and saving. It should stay under 3 s, and each PDF under 2 MB.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from io import BytesIO
from typing import Any

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import ndimage, sparse

import sctopics as st

from .common import print_table

N_GROUPS = 10
N_GENES = 50


def measure_file_size(plot: Callable[..., Any], file_format: str) -> int:
    """Draw and save a plot, and return the file size in bytes."""
    figure, file = plot(show=False).figure, BytesIO()
    figure.savefig(file, format=file_format)
    plt.close(figure)
    return file.tell()


def simulate_cells(n_cells: int, n_topics: int) -> ad.AnnData:
    """Simulate cells with noisy proportions, groups, a time and an embedding."""
    rng = np.random.default_rng(0)
    main_topic = rng.integers(n_topics, size=n_cells)
    weights = rng.gamma(0.3 + 5 * np.eye(n_topics)[main_topic])
    proportions = weights / weights.sum(axis=1, keepdims=True)
    genes = rng.dirichlet(np.ones(N_GENES), n_topics)
    adata = ad.AnnData(sparse.csr_array(rng.poisson(50 * proportions @ genes), dtype=np.float32))
    adata.obs["group"] = pd.Categorical(main_topic % N_GROUPS)
    adata.obs["time"] = rng.normal(main_topic, 3)
    adata.obsm["X_umap"] = rng.normal(4 * rng.normal(size=(n_topics, 2))[main_topic])
    st.tl.add_fit(adata, proportions, gene_probabilities=genes.T)
    return adata


def add_sections(adata: ad.AnnData, n_sections: int, *, images: bool = False) -> ad.AnnData:
    """Return a copy with square grids. Adjacent spots are independent, which compresses worst."""
    adata = adata.copy()
    index, section = np.divmod(np.arange(adata.n_obs), n_sections)
    side = int(np.sqrt(index.max())) + 1
    adata.obs["section"] = pd.Categorical(section.astype(str))
    adata.obsm["spatial"] = 10.0 * np.column_stack(np.divmod(index, side))
    if images:
        texture = ndimage.gaussian_filter(np.random.default_rng(0).random((2000, 2000)), 2)
        image = plt.get_cmap("RdPu")(plt.Normalize()(texture))[..., :3].astype(np.float32)
        factors = {"tissue_hires_scalef": 200 / side, "spot_diameter_fullres": 7}
        library = {"images": {"hires": image}, "scalefactors": factors}
        adata.uns["spatial"] = dict.fromkeys(adata.obs["section"].cat.categories, library)
    return adata


def create_plot_calls(adata: ad.AnnData) -> dict[str, Callable[..., Any]]:
    """Return the calls to time."""
    st.tl.check_model(adata)
    genes = st.datasets.simulate_multinomial_genes(300, 30_000, 4)
    st.tl.differential_expression(genes, key="truth")
    one_section, four_sections, with_images = (
        add_sections(adata, 1),
        add_sections(adata, 4),
        add_sections(adata, 4, images=True),
    )
    pl = st.pl
    return {
        "structure": partial(pl.structure, adata, "group"),
        "structure, every cell, along": partial(pl.structure, adata, along="time", n_cells=None),
        "proportions": partial(pl.proportions, adata, "group"),
        "trend": partial(pl.trend, adata, "time", groupby="group"),
        "embedding": partial(pl.embedding, adata),
        "embedding, groups": partial(pl.embedding, adata, color="group"),
        "embedding, labels on data": partial(
            pl.embedding, adata, color="group", legend_loc="on data"
        ),
        "hexbin": partial(pl.hexbin, adata, "umap"),
        "check_model": partial(pl.check_model, adata),
        "spatial, 1 section": partial(pl.spatial, one_section),
        "spatial, 4 sections": partial(pl.spatial, four_sections),
        "spatial, 4 sections, images": partial(pl.spatial, with_images),
        "spatial, main topic, images": partial(pl.spatial, with_images, kind="main"),
        "spatial, pies, 1 section": partial(pl.spatial, one_section, kind="pie"),
        "spatial, pies, images": partial(pl.spatial, with_images, kind="pie"),
        "volcano, 30,000 genes": partial(pl.volcano, genes, "k1", key="truth"),
    }


def main() -> None:
    """Print one row per plot."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=200_000)
    parser.add_argument("--topics", type=int, default=10)
    parser.add_argument("--only", default="", help="a word in the names of the plots to time")
    parser.add_argument("--cpu", action="store_true", help="CPU time, for a busy computer")
    options = parser.parse_args()
    clock = time.process_time if options.cpu else time.perf_counter
    plt.switch_backend("agg")
    rows = []
    for name, plot in create_plot_calls(simulate_cells(options.cells, options.topics)).items():
        if options.only in name:
            row: dict[str, Any] = {"plot": name}
            for file_format in ("png", "pdf"):
                start = clock()
                size = measure_file_size(plot, file_format)
                row[f"{file_format.upper()}, s"] = clock() - start
            rows.append(row | {"PDF, MB": size / 1e6})
    print_table(rows)


if __name__ == "__main__":
    main()
