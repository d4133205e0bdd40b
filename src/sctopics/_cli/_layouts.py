"""The file names under which pipelines and GEO store a count matrix and its companion files."""

import os
import re
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import NamedTuple

from .._arguments import format_names

#: Where a run's directory, or its ``outs``, holds matrices. The first row with a matrix is used.
_SUBDIRECTORIES = (
    ("per_sample_outs/*", "per_sample_outs/*/count"),  # cellranger multi
    (),  # The directory itself
    ("count",),  # cellranger aggr
    ("binned_outputs/*", "square_*um", "segmented_outputs"),  # Visium HD
    ("Gene*", "*Solo.out/Gene*"),  # STARsolo
    ("all-sample", "all-well"),  # Parse
)
#: Matrix paths, each with any sample prefix and an optional ".gz". Of one sample's matrices the
#: first is used: unfiltered ones come last, because they include empty droplets.
_MATRIX_NAMES = (
    "filtered_feature_bc_matrix.h5",  # Cell Ranger 3 and later, Space Ranger
    "filtered_feature_bc_matrix/matrix.mtx",
    "filtered_gene_bc_matrices_h5.h5",  # Cell Ranger 2
    "filtered_gene_bc_matrices.h5",
    "filtered_gene_bc_matrices*/*/matrix.mtx",
    "sample_feature_bc_matrix.h5",  # cellranger multi 6
    "sample_feature_bc_matrix/matrix.mtx",
    "filtered_peak_bc_matrix.h5",  # Cell Ranger ATAC
    "filtered_peak_bc_matrix*/matrix.mtx",
    "filtered_feature_cell_matrix.h5",  # Visium HD, segmented
    "filtered_feature_cell_matrix/matrix.mtx",
    "cell_feature_matrix.h5",  # Xenium
    "cell_feature_matrix/matrix.mtx",
    "filtered/matrix.mtx",  # STARsolo
    "DGE_filtered/*.mtx",  # Parse
    "counts_filtered/*.mtx",  # kallisto
    "matrix.mtx",
    "raw_feature_bc_matrix.h5",
    "raw_feature_bc_matrix/matrix.mtx",
    "raw_gene_bc_matrices_h5.h5",
    "raw_peak_bc_matrix.h5",
    "raw_feature_cell_matrix.h5",
    "raw/matrix.mtx",
    "DGE_unfiltered/*.mtx",
    "counts_unfiltered/*.mtx",
    "raw/UniqueAndMult-*.mtx",  # STARsolo
    ".mtx",
)
#: File and directory names that all runs of a pipeline share, so they identify no sample.
_GENERIC_NAME = re.compile(
    r"(sample_)?(filtered|raw)(_\w+_(bc|cell)_matri\w+)?|(cell_feature_|count_)?matrix|outs|count"
    r"|sample_feature_bc_matrix|binned_outputs|Solo\.out|Gene(Full\w*)?|UniqueAndMult-\w+|all-(sample|well)"
    r"|DGE(_(un)?filtered)?|counts_(un)?filtered|cells_x_genes"
)
_VISIUM_HD_RESOLUTION = re.compile(r"square_\d+um|segmented_outputs")


class Sample(NamedTuple):
    """The directory and the file name prefix that the files of one sample share."""

    directory: Path
    #: Without its trailing separator, such as "GSM1_a". Often empty.
    prefix: str


def strip_gzip_suffix(path: Path) -> Path:
    """Return `path` without a final ".gz"."""
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def glob_files(directory: Path, patterns: Iterable[str]) -> list[Path]:
    """Return the files that match `patterns`, with or without ".gz", each only once."""
    paths: dict[Path, Path] = {}
    for pattern in patterns:
        for path in sorted([*directory.glob(pattern), *directory.glob(f"{pattern}.gz")]):
            # macOS stores metadata in hidden files of the same name.
            if path.is_file() and not path.name.startswith("."):
                paths.setdefault(strip_gzip_suffix(path), path)
    return list(paths.values())


def identify_sample(matrix_path: Path) -> tuple[Sample, int]:
    """Return the sample of a matrix, and the index of its name in `_MATRIX_NAMES`."""
    path = strip_gzip_suffix(matrix_path.parent.resolve() / matrix_path.name)
    matches = [name for name in _MATRIX_NAMES if path.match(f"*{name}")]
    if not matches:
        return Sample(path.parent, path.stem), len(_MATRIX_NAMES)
    name = max(matches, key=lambda name: name.count("/"))
    depth = name.count("/")
    prefix = path.parts[-1 - depth].rpartition(re.split(r"[/*]", name)[0])[0]
    return Sample(path.parents[depth], prefix.rstrip("._-")), _MATRIX_NAMES.index(name)


def list_matrices(directory: Path) -> list[Path]:
    """Return the preferred matrix of each sample in `directory`."""
    paths = glob_files(directory, (f"*{name}" for name in _MATRIX_NAMES))
    ranks = {path: identify_sample(path) for path in paths}
    best_ranks = dict(sorted(ranks.values(), reverse=True))
    return [path for path, (sample, rank) in ranks.items() if rank == best_ranks[sample]]


def find_matrix(directory: Path) -> Path:
    """Return the only count matrix in a directory of matrices or in a pipeline's output."""
    for patterns in _SUBDIRECTORIES:
        for root in (directory, directory / "outs"):
            subdirectories = [path for pattern in patterns for path in root.glob(f"{pattern}/")]
            subdirectories = subdirectories if patterns else [root]
            paths = sorted(path for parent in subdirectories for path in list_matrices(parent))
            if len(paths) > 1:
                names = format_names((path.relative_to(directory) for path in paths), 24)
                raise ValueError(f"it has several matrices ({names}). Pass one of them")
            if paths:
                return paths[0]
    names = format_names(sorted(path.name for path in directory.iterdir()))
    raise ValueError(
        "it has no matrix.mtx, filtered_feature_bc_matrix.h5 or other matrix of a known pipeline. "
        f"Pass the file or subdirectory with the counts. Its entries are {names}"
    )


def find_companion(matrix_path: Path, stems: tuple[str, ...]) -> Path:
    """Return the file that labels an axis of a Matrix Market file, such as its barcodes.tsv.

    Text before and after one of `stems`, as in "GSM1_barcodes_a.tsv", must also surround the
    matrix's name, and the longest match is used. Otherwise one file whose prefix belongs to no
    matrix is accepted: a GEO series can have a single list of genes.
    """
    matrix_stem = _normalize_stem(matrix_path)
    matrix_stems = [
        f"{_normalize_stem(path)}_" for path in glob_files(matrix_path.parent, ["*.mtx"])
    ]
    paths = glob_files(matrix_path.parent, ["*.tsv", "*.bed", "*.txt", "*.csv"])
    match_lengths, shared_paths = {}, []
    for stem, path in product(stems, paths):
        prefix, match, suffix = _normalize_stem(path).rpartition(stem)
        if match and f"{matrix_stem}_".startswith(prefix) and matrix_stem.endswith(suffix):
            match_lengths[path] = len(prefix + suffix)
        elif match and not suffix and not any(other.startswith(prefix) for other in matrix_stems):
            shared_paths.append(path)
    if match_lengths:
        return max(match_lengths, key=match_lengths.__getitem__)
    if len(set(shared_paths)) == 1:
        return shared_paths[0]
    names = format_names(f"{stem}.tsv" for stem in stems)
    raise ValueError(f"{matrix_path.name} has none of {names} (or .txt, .csv) with the same prefix")


def _normalize_stem(path: Path) -> str:
    return re.sub(r"[._-]+", "_", strip_gzip_suffix(path).stem.lower())


def list_sample_names(path: Path) -> list[str]:
    """Return the components of `path` that can identify a sample, innermost first."""
    path = Path(os.path.normpath(path.absolute()))
    stem = path.name if path.is_dir() and path.suffix != ".zarr" else strip_gzip_suffix(path).stem
    names = [stem, *(parent.name for parent in path.parents)]
    names = [name for name in names if name and not _GENERIC_NAME.fullmatch(name)]
    if len(names) > 1 and _VISIUM_HD_RESOLUTION.fullmatch(names[0]):
        names[:2] = [f"{names[1]}_{names[0]}"]
    return names or ["counts"]
