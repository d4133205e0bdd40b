"""Read tissue sections: their spots, spot diameters, axis limits and images."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import format_names
from .._core.types import Floats, Integers
from .._store import load_into_memory
from ._plot_arguments import read_groups
from ._section_detection import MAX_SECTIONS, find_section_columns
from ._spacing import compute_neighbor_distances, estimate_spacing, is_plausible_diameter


class Section(NamedTuple):
    """One tissue section. Lengths are in the units of its coordinates."""

    name: str
    #: Row indices in the AnnData.
    cells: Integers
    #: The coordinates of `cells`.
    points: Floats
    diameter: float
    #: The axis limits, as [[left, bottom], [right, top]], with y increasing downwards.
    window: Floats
    #: The diameter at which adjacent spots touch. None for an embedding.
    spacing: float | None = None
    image: Any = None
    pixels_per_unit: float = 1

    def replace_diameter(self, diameter: float) -> Section:
        """Return a copy with another spot `diameter`, and `spacing` scaled in proportion."""
        spacing = self.spacing and self.spacing * diameter / self.diameter
        return self._replace(diameter=diameter, spacing=spacing)

    @property
    def width(self) -> float:
        """The width of the window."""
        return float(np.ptp(self.window[:, 0]))


def read_sections(
    adata: AnnData,
    coordinates: Floats,
    *,
    library_key: str | None = None,
    names: str | Sequence[str] | None = None,
    image: bool | str = False,
) -> list[Section]:
    """Return the sections in `names` (by default all), with windows of equal shape and scale."""
    stored = adata.uns.get("spatial")
    stored = stored if isinstance(stored, Mapping) else {}
    libraries = {str(name): entry for name, entry in stored.items() if isinstance(entry, Mapping)}
    if library_key is None:
        columns = find_section_columns(adata, coordinates, libraries)
    else:
        columns = [library_key]
    groups = _group_cells(adata, np.flatnonzero(~np.isnan(coordinates[:, 0])), columns)
    cells_by_name = {", ".join(labels): cells for labels, cells in groups.items()}
    if len(cells_by_name) == len(libraries) == 1:
        libraries = dict(zip(cells_by_name, libraries.values(), strict=True))
    elif len(columns) > 1:
        libraries = {", ".join(labels): libraries.get(labels[0], {}) for labels in groups}
    if names is not None:
        requested = list(map(str, np.atleast_1d(names)))
        if not requested or not set(requested) <= set(cells_by_name):
            raise ValueError(
                f"sections={names!r} must be among "
                f"{format_names(filter(None, cells_by_name), 40)}. To use another column of obs "
                "for the sections, pass library_key."
            )
        cells_by_name = {name: cells_by_name[name] for name in requested}

    factors = [
        load_into_memory(libraries.get(name, {}).get("scalefactors", {})) for name in cells_by_name
    ]
    spots = [coordinates[cells] for cells in cells_by_name.values()]
    distances = list(map(compute_neighbor_distances, spots))
    stored_diameters = pd.Series([entry.get("spot_diameter_fullres") for entry in factors])
    diameters = pd.to_numeric(stored_diameters, errors="coerce").to_numpy(float)
    is_plausible = list(map(is_plausible_diameter, diameters, spots, distances, strict=True))
    diameters = np.where(is_plausible, diameters, np.nan)
    # Scans differ in resolution, so a spot is the unit of length if its size is known in all.
    units = diameters if all(is_plausible) else np.ones(len(cells_by_name))
    spacing = estimate_spacing(list(map(np.divide, distances, units, strict=True)))
    spacing = 1 if np.isnan(spacing) else spacing
    diameters = np.where(diameters > 0, diameters, spacing)
    extents = np.array([np.ptp(points, axis=0) for points in spots]) + diameters[:, None]
    extent = (extents / units[:, None]).max(axis=0)
    # Add a 4% margin, and limit the aspect ratio to 5.
    half_extent = 0.52 * np.maximum(extent, extent.max() / 5) * [[-1, 1], [1, -1]]
    sections = []
    for index, (name, cells) in enumerate(cells_by_name.items()):
        center = (spots[index].min(axis=0) + spots[index].max(axis=0)) / 2
        window = center + units[index] * half_extent
        scan = _read_image(libraries.get(name, {}).get("images", {}), factors[index], image)
        diameter, pitch = float(diameters[index]), spacing * units[index]
        sections.append(Section(name, cells, spots[index], diameter, window, pitch, *scan))
    if isinstance(image, str) and all(section.image is None for section in sections):
        raise ValueError(
            f"No section has an image {image!r} with the scale factor 'tissue_{image}_scalef' in "
            f"adata.uns['spatial'], which holds the libraries {format_names(libraries)}."
        )
    return sections


def _read_image(images: Mapping, factors: Mapping, image: bool | str) -> tuple[Any, float]:
    """Return the image that `image` selects and its pixels per coordinate unit, or (None, 1)."""
    for name in [image] if isinstance(image, str) else ["hires", "lowres", *images] * image:
        if name in images and f"tissue_{name}_scalef" in factors:
            return load_into_memory(images[name]), float(factors[f"tissue_{name}_scalef"])
    return None, 1


def _group_cells(
    adata: AnnData, cells: Integers, columns: list[str]
) -> dict[tuple[str, ...], Integers]:
    """Split `cells` by their labels in `columns` of obs, in the order of the categories."""
    groups: dict[tuple[str, ...], Integers] = {(): cells}
    for column in columns:
        labels = read_groups(adata, column, MAX_SECTIONS)
        groups = {
            (*key, labels.categories[code]): members[labels.codes[members] == code]
            for key, members in groups.items()
            for code in np.unique(labels.codes[members])
        }
    return groups
