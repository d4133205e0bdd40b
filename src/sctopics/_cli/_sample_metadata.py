"""Spatial coordinates, tissue images and aggregated samples, from the files beside a matrix."""

import gzip
import json
from glob import escape
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import format_names, warn_user
from .._input._text_tables import read_text_table
from ._layouts import Sample, glob_files, identify_sample, list_matrices, list_sample_names
from ._sparse_matrices import convert_numeric_columns

_VISIUM_COLUMNS = [
    "barcode", "in_tissue", "array_row", "array_col", "pxl_row_in_fullres", "pxl_col_in_fullres"
]  # fmt: skip
#: The columns with a spot's or a cell's name, x and y.
_VISIUM_COORDINATES = ["barcode", "pxl_col_in_fullres", "pxl_row_in_fullres"]
_XENIUM_COORDINATES = ["cell_id", "x_centroid", "y_centroid"]
_COORDINATE_FILE_NAMES = (
    *("cell_segmentations.geojson", "tissue_positions.csv", "tissue_positions_list.csv"),
    *("tissue_positions.parquet", "aggr_tissue_positions*.csv", "cells.csv", "cells.parquet"),
)
_AGGR_ID_COLUMNS = ("sample_id", "library_id")
#: Of Cell Ranger and Space Ranger, of Cell Ranger ATAC, and of Cell Ranger ARC.
_AGGR_FILE_NAMES = ("aggregation.csv", "aggregation_csv.csv", "aggr.csv")
_AGGR_PATH_COLUMNS = (
    *("molecule_h5", "cloupe_file", "spatial_folder", "sample_outs", "fragments", "cells"),
    *("atac_fragments", "per_barcode_metrics", "gex_molecule_info"),
)


def add_sample_metadata(adata: AnnData, matrix_path: Path) -> None:
    """Add the coordinates and images, as squidpy stores them, and the samples of an aggr run."""
    sample, _ = identify_sample(matrix_path)
    # All Visium slides have the same barcodes, so only file names can assign positions to one.
    matrix_paths = list_matrices(sample.directory) or glob_files(sample.directory, ["*.h5"])
    samples = {identify_sample(path)[0] for path in matrix_paths}
    prefixes = [f"{escape(sample.prefix)}[._-]"] if sample.prefix else []
    if samples == {sample} or not sample.prefix:
        prefixes.append("")
    if matrix_path.parent.resolve() != sample.directory:
        prefixes.insert(0, f"{escape(matrix_path.parent.resolve().name)}/")
    patterns = [prefix + infix for prefix in prefixes for infix in ("spatial/", "spatial_", "")]

    library_ids = _add_aggregated_samples(adata, sample)
    if (coordinates := _read_coordinates(sample.directory, patterns, adata.obs_names)) is None:
        if "" in prefixes and (directory := sample.directory / "spatial").is_dir():
            warn_user(
                f"{directory} has no tissue_positions file, so the topics are not drawn in space."
            )
        return
    adata.obsm["spatial"] = coordinates
    library_patterns = {name: [f"spatial/{escape(name)}/"] for name in library_ids}
    library_patterns = library_patterns or {list_sample_names(matrix_path)[0]: patterns}
    libraries = {
        name: library
        for name, image_prefixes in library_patterns.items()
        if (library := _read_images(sample.directory, image_prefixes))
    }
    if libraries:
        adata.uns["spatial"] = libraries


def _find_file(directory: Path, prefixes: list[str], name: str) -> Path | None:
    """Return the first file called `name` after one of the glob patterns `prefixes`."""
    return next(iter(glob_files(directory, (prefix + name for prefix in prefixes))), None)


def _read_bytes(path: Path) -> bytes:
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def _add_aggregated_samples(adata: AnnData, sample: Sample) -> list[str]:
    """Copy aggregation.csv into obs, and return its ids. A barcode's suffix is its row number."""
    outs = sample.directory.parent if sample.directory.name == "count" else sample.directory
    suffixes = adata.obs_names.str.split("-").str[-1]
    # Beside the matrix of a single GEM well, such a file is the input of another run.
    if (
        sample.prefix
        or suffixes.nunique() == 1
        or not (paths := glob_files(outs, _AGGR_FILE_NAMES))
    ):
        return []
    table = read_text_table(path := paths[0])
    if (id_column := next((name for name in table if name in _AGGR_ID_COLUMNS), None)) is None:
        raise ValueError(
            f"{path.name} must have one of the columns {format_names(_AGGR_ID_COLUMNS)}"
        )
    annotations = table.drop(columns=[id_column, *_AGGR_PATH_COLUMNS], errors="ignore")
    table = table[[id_column]].join(convert_numeric_columns(annotations))
    table.index = pd.RangeIndex(1, len(table) + 1).astype(str)
    if len(missing := adata.obs_names[~suffixes.isin(table.index)]):
        raise ValueError(
            f"{path.name} has {len(table)} samples, none for {format_names(missing, 3)}"
        )
    adata.obs = adata.obs.assign(**table.loc[suffixes].set_axis(adata.obs_names))
    return list(table[id_column])


def _read_positions(path: Path) -> pd.DataFrame | None:
    """Return the name, x and y of Visium's spots or Xenium's cells."""
    if ".parquet" in path.suffixes:
        table = pd.read_parquet(BytesIO(_read_bytes(path)))
    else:
        table = read_text_table(path, header=None)
        header = list(table.iloc[0].str.lower())
        # Space Ranger 1 writes no header.
        names = header if {"barcode", "cell_id"} & set(header) else _VISIUM_COLUMNS
        table = table.rename(columns=dict(zip(table.columns, names, strict=False)))
    is_visium = "tissue_positions" in path.name
    columns = _VISIUM_COORDINATES if is_visium else _XENIUM_COORDINATES
    if set(columns) <= set(table):
        return table[columns]
    if is_visium:
        raise ValueError(f"{path.name} must have the columns {format_names(_VISIUM_COLUMNS)}")
    # Not an error, because other pipelines also write a cells.csv.
    warn_user(f"{path} lacks one of {format_names(columns)}, so it gives no coordinates.")
    return None


def _read_polygon_centers(path: Path) -> pd.DataFrame:
    """Return the mean vertex of each cell that Space Ranger segmented."""
    return pd.DataFrame(
        (
            f"cellid_{int(cell['properties']['cell_id']):09}-1",
            # A GeoJSON ring repeats its first vertex.
            *np.mean(cell["geometry"]["coordinates"][0][:-1], axis=0),
        )
        for cell in json.loads(_read_bytes(path))["features"]
    )


def _read_coordinates(directory: Path, prefixes: list[str], barcodes: pd.Index) -> Any:
    """Return the x and y of each barcode, or None if the sample has no file of coordinates."""
    for name in _COORDINATE_FILE_NAMES:
        read = _read_polygon_centers if name.endswith(".geojson") else _read_positions
        if (path := _find_file(directory, prefixes, name)) and (table := read(path)) is not None:
            table = table.iloc[:, 1:].set_axis(table.iloc[:, 0].astype(str))
            table = table[~table.index.duplicated(keep=False)].reindex(barcodes)
            table = table.apply(pd.to_numeric, errors="coerce")
            if len(missing := barcodes[table.isna().any(axis=1)]):
                raise ValueError(
                    f"{path.name} has no unique numeric x and y for {format_names(missing, 3)}"
                )
            return table.to_numpy(float)
    return None


def _read_images(directory: Path, prefixes: list[str]) -> dict[str, Any] | None:
    """Return a Visium library's images and scale factors, or None without the scale factors."""
    from matplotlib.image import imread

    if (scale_path := _find_file(directory, prefixes, "scalefactors_json.json")) is None:
        return None
    scale_factors = json.loads(_read_bytes(scale_path))
    return {
        "images": {
            resolution: imread(BytesIO(_read_bytes(path)))
            for resolution in ("hires", "lowres")
            if (path := _find_file(directory, prefixes, f"tissue_{resolution}_image.png"))
        },
        "scalefactors": {name: float(value) for name, value in scale_factors.items()},
    }
