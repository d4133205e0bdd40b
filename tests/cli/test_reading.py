"""The formats and directory layouts that the command reads."""

import gzip
import json
import warnings
from contextlib import ExitStack
from io import BytesIO
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imsave
from numpy.testing import assert_allclose, assert_array_equal
from scipy import io, sparse

import sctopics as st
from sctopics._cli import _dense_tables, _reading
from sctopics._cli._layouts import list_sample_names

COUNTS = st.datasets.simulate_lda(60, 20, 2).X.astype(np.int32)
BARCODES = [f"AACGTTAC{cell:02}-1" for cell in range(60)]
IDS = [f"FBgn{gene:07}" for gene in range(20)]
SYMBOLS = ["nan", "NA", "twin", "twin", *(f"g{gene}" for gene in range(16))]
NAMES = [*SYMBOLS[:3], "twin-1", *SYMBOLS[4:]]
FEATURES = [f"{id_}\t{symbol}\tGene Expression" for id_, symbol in zip(IDS, SYMBOLS, strict=True)]
COORDINATES = np.c_[100 + np.arange(60), np.arange(60)]
POSITIONS = pd.DataFrame(
    {"barcode": BARCODES, "in_tissue": 1, "array_row": 0, "array_col": 0}
    | {"pxl_row_in_fullres": COORDINATES[:, 1], "pxl_col_in_fullres": COORDINATES[:, 0]}
)[::-1]


def read_and_check(path, barcodes=BARCODES, genes=NAMES):
    """Read `path`, and assert that it has `COUNTS` under these names."""
    with ExitStack() as stack:
        adata = _reading.read_input(path, stack)
        assert_array_equal(sparse.csr_array(adata.X[:60]).toarray(), COUNTS.toarray())
        assert (list(adata.obs_names), list(adata.var_names)) == (barcodes, genes)
        return adata


def write_bytes(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def write_lines(path, lines, line_end="\n"):
    return write_bytes(path, "".join(line + line_end for line in lines).encode())


def write_mtx(path, matrix=COUNTS.T):
    io.mmwrite(buffer := BytesIO(), matrix)
    return write_bytes(path, buffer.getvalue())


def write_h5(path, matrix=COUNTS, barcodes=BARCODES, genomes=()):
    """Write the format of Cell Ranger 3, or that of Cell Ranger 2 with `genomes`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    labels = {"features/id": IDS, "features/name": SYMBOLS}
    labels["features/feature_type"] = ["Gene Expression"] * 20
    labels = {"genes": IDS, "gene_names": SYMBOLS} if genomes else labels
    with h5py.File(path, "w") as file:
        for group in genomes or ["matrix"]:
            for name, values in (labels | {"barcodes": barcodes}).items():
                file[f"{group}/{name}"] = np.array(values, "S")
            for name in ("data", "indices", "indptr"):
                file[f"{group}/{name}"] = getattr(matrix, name)
            file[f"{group}/shape"] = matrix.T.shape
    return path


def write_matrix(path, matrix=COUNTS):
    """Write a 10x .h5 file, or an .mtx file with its barcodes and features."""
    if path.suffix == ".h5":
        return write_h5(path, matrix)
    for name, lines in (("barcodes", BARCODES), ("features", FEATURES)):
        file_name = name.join(path.name.rsplit("matrix", 1)).replace(".mtx", ".tsv")
        write_lines(path.with_name(file_name), lines)
    return write_mtx(path, matrix.T)


def write_anndata(path, compat="0.13", **slots):
    adata = ad.AnnData(COUNTS, pd.DataFrame(index=BARCODES), pd.DataFrame(index=NAMES), **slots)
    with warnings.catch_warnings(action="ignore"):  # About the Zarr format version.
        (adata.write_zarr if path.suffix == ".zarr" else adata.write_h5ad)(path, compat=compat)
    return path


@pytest.mark.parametrize(
    "paths",
    [
        "matrix.mtx",
        "GSM1_matrix_a.mtx.gz",
        "GSM1_filtered_feature_bc_matrix.h5 GSM1_raw_feature_bc_matrix.h5 GSM1_matrix.mtx.gz",
        "outs/filtered_feature_bc_matrix/matrix.mtx.gz outs/raw_feature_bc_matrix.h5",
        "filtered_gene_bc_matrices/dm6/matrix.mtx",
        "outs/count/filtered_feature_bc_matrix.h5",
        "outs/per_sample_outs/a/count/sample_filtered_feature_bc_matrix.h5 "
        "outs/multi/count/raw_feature_bc_matrix.h5",
        "per_sample_outs/a/sample_filtered_feature_bc_matrix.h5 raw_feature_bc_matrix.h5",
        "filtered_peak_bc_matrix.h5 filtered_tf_bc_matrix.h5 raw_peak_bc_matrix.h5",
        "outs/binned_outputs/square_008um/filtered_feature_bc_matrix.h5",
        "a_Solo.out/GeneFull/filtered/matrix.mtx a_Solo.out/GeneFull/raw/matrix.mtx",
        "cell_feature_matrix/matrix.mtx.gz",
        "per_sample_outs/a/count/sample_feature_bc_matrix.h5",
        "outs/filtered_gene_bc_matrices_mex/hg19/matrix.mtx",
    ],
)
def test_directory_resolves_to_its_preferred_matrix(tmp_path, paths):
    for index, path in enumerate(paths.split()):
        write_matrix(tmp_path / path, COUNTS * (index + 1))
    assert list(read_and_check(tmp_path).var["gene_ids"]) == IDS


@pytest.mark.parametrize(
    "paths",
    [
        ["a_matrix.mtx", "b_matrix.mtx.gz"],
        ["a_filtered_feature_bc_matrix.h5", "b_matrix.mtx"],
        ["a_filtered_feature_bc_matrix.h5", "b_raw_feature_bc_matrix.h5"],
        [f"per_sample_outs/{name}/count/sample_filtered_feature_bc_matrix.h5" for name in "ab"],
        [f"Solo.out/{name}/filtered/matrix.mtx" for name in ("Gene", "GeneFull")],
    ],
)
def test_directory_with_several_samples_is_rejected_with_their_paths(tmp_path, paths):
    for path in paths:
        read_and_check(write_matrix(tmp_path / path))
    with pytest.raises(ValueError, match="several matrices") as error:
        read_and_check(tmp_path)
    assert all(Path(path).name in str(error.value) for path in paths)


def test_gene_list_is_shared_only_if_it_belongs_to_no_other_matrix(tmp_path):
    for name in "ab":
        path = write_matrix(tmp_path / f"{name}_matrix.mtx")
    (tmp_path / "b_features.tsv").unlink()
    with pytest.raises(ValueError, match=r"b_matrix\.mtx has none of 'features\.tsv'"):
        read_and_check(path)
    write_lines(tmp_path / "GSE1_genes.tsv.gz", FEATURES, "\t\r\n\r\n")
    read_and_check(path)
    write_lines(tmp_path / "b_barcodes.tsv", BARCODES[1:])
    with pytest.raises(ValueError, match=r"\(20, 60\), but b_barcodes\.tsv lists 59 cells"):
        read_and_check(path)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([f"chr2\t{n}\t{n + 1}" for n in range(20)], [f"chr2:{n}-{n + 1}" for n in range(20)]),
        ([f"{symbol}\tGene Expression" for symbol in SYMBOLS], NAMES),
        (["\tgene_ids", *(f"{name}\t{id_}" for name, id_ in zip(NAMES, IDS, strict=True))], NAMES),
        (["gene_id\tgene_name\ttype", *FEATURES], NAMES),
        (['""\t"x"', *(f'"{n}"\t"{symbol}"' for n, symbol in enumerate(SYMBOLS, 1))], NAMES),
    ],
)
def test_gene_names_follow_the_columns_of_the_features_file(tmp_path, lines, expected):
    write_matrix(tmp_path / "matrix.mtx")
    write_lines(tmp_path / "features.tsv", lines)
    read_and_check(tmp_path, genes=expected)


@pytest.mark.parametrize("cell_count", [60, 20])
def test_kallisto_and_parse_matrices_are_cells_by_genes(tmp_path, cell_count):
    counts, barcodes = COUNTS[:cell_count], BARCODES[:cell_count]
    kallisto, parse = tmp_path / "a/counts_unfiltered", tmp_path / "b/all-sample/DGE_filtered"
    write_mtx(kallisto / "GSM1_cells_x_genes.mtx", counts)
    for name, lines in {"barcodes": barcodes, "genes": IDS, "genes.names": SYMBOLS}.items():
        write_lines(kallisto / f"GSM1_cells_x_genes.{name}.txt", lines)
    write_mtx(parse / "count_matrix.mtx.gz", counts)
    genes = pd.DataFrame({"gene_id": IDS, "gene_name": SYMBOLS, "genome": "dm6"})
    genes.to_csv(parse / "all_genes.csv.gz", index=False)
    cells = pd.DataFrame({"bc_wells": barcodes, "sample": "s", "gene_count": 7})
    cells.to_csv(parse / "cell_metadata.csv", index=False, sep=";")
    for name in "ab":
        adata = _reading.read_input(tmp_path / name, ExitStack())
        assert_array_equal(adata.X.toarray(), counts.toarray())
        assert (list(adata.var_names), list(adata.var["gene_ids"])) == (NAMES, IDS)
    assert adata.obs.loc[BARCODES[0]].to_dict() == {"sample": "s", "gene_count": 7}


def test_legacy_h5_joins_its_genomes(tmp_path):
    with ExitStack() as stack:
        adata = _reading.read_input(write_h5(tmp_path / "a.h5", genomes=["hg19", "mm10"]), stack)
    assert_array_equal(adata.X.toarray(), np.tile(COUNTS.toarray(), 2))
    assert list(adata.var["genome"]) == ["hg19"] * 20 + ["mm10"] * 20


@pytest.mark.parametrize("has_genes_in_rows", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.tsv.gz", {"sep": "\t"}),
        ("a.csv", {"sep": ";", "encoding": "utf-8-sig", "lineterminator": "\r\n"}),
        ("a.txt", {"sep": " ", "index_label": False, "quoting": 2}),
    ],
)
def test_dense_table_in_either_orientation(tmp_path, monkeypatch, name, options, has_genes_in_rows):
    monkeypatch.setattr(_dense_tables, "_FIELDS_PER_CHUNK", 1)
    table = pd.DataFrame(COUNTS.toarray(), BARCODES, NAMES)
    (table.T if has_genes_in_rows else table).to_csv(tmp_path / name, **options)
    assert sparse.issparse(read_and_check(tmp_path / name).X)


def test_dense_table_separates_annotations_and_totals_from_counts(tmp_path):
    table = pd.DataFrame(COUNTS.toarray().T, IDS, BARCODES)
    table.insert(0, "symbol", NAMES)
    table.insert(1, "Length", 900)
    table.loc["Total"] = ["", 0, *COUNTS.sum(axis=1).flat]
    path = write_lines(tmp_path / "a.csv", ["", "#Program", "", "# Version 2", table.to_csv()])
    assert read_and_check(path, genes=IDS).var.iloc[0].to_dict() == {"symbol": "nan", "Length": 900}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b",a,b\nc,1,2\nd,3,4\n", "header of the first column to 'gene' or 'cell'"),
        ("a.csv", b"gene;a;b\nc;1;2,5\nd;3;4,0\n", "row 'c', column 'b' has '2,5'"),
        ("a.csv", b"gene,a,b\nc,1,2\nd,3\n", "row 'd', column 'b'"),
        ("a.csv", b"a,b\n0,1\n0,3\n", "first column must name the rows"),
        ("a.tsv", b"Title\ngene\ta\tb\nc\t1\t2\n", "first line must be the header"),
        ("a.txt", "gene\ta\nb\t1\n".encode("utf-16"), "is not UTF-8"),
        ("a.h5ad.gz", b"data", r"compressed or archived \(\.gz\)"),
        ("a.rds", b"data", r"format \(\.rds\) is not supported.* must be an \.h5ad file"),
    ],
)
def test_invalid_file_error_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        read_and_check(write_bytes(tmp_path / name, content))


def test_program_table_has_nan_for_missing_values(tmp_path):
    path = write_lines(tmp_path / "a.csv", ["\ufeff;1;End", "NA;0.5;NA", "007; ;2", ";;"], "\r\n")
    expected = pd.DataFrame({"1": [0.5, np.nan], "End": [np.nan, 2]}, ["NA", "007"])
    actual = _reading.read_reference(path, ExitStack())
    pd.testing.assert_frame_equal(actual, expected, check_names=False, check_column_type=False)


@pytest.mark.parametrize("is_large", [False, True])
def test_fit_is_identical_for_every_format(tmp_path, monkeypatch, is_large):
    def fit_proportions(path):
        read_and_check(path)
        with ExitStack() as stack:
            adata = _reading.read_input(path, stack)
            assert _reading.is_on_disk(adata) == (is_large and path.suffix != ".mtx")
            st.tl.fit_topics(adata, 2)
        return adata.obsm["topics"].to_numpy()

    if is_large:
        monkeypatch.setattr(_reading, "MAX_IN_MEMORY_BYTES", 100)
    expected = fit_proportions(write_matrix(tmp_path / "matrix.mtx"))
    for name, write in (("a.h5", write_h5), ("a.h5ad", write_anndata), ("a.zarr", write_anndata)):
        assert_array_equal(fit_proportions(write(tmp_path / name)), expected)


@pytest.mark.parametrize("compat", ["0.13", "0.14"])
@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
def test_large_layers_and_raw_stay_on_disk(tmp_path, monkeypatch, name, compat):
    monkeypatch.setattr(_reading, "MAX_IN_MEMORY_BYTES", 100)
    raw = {"X": COUNTS.tocsc(), "var": pd.DataFrame(index=NAMES)}
    path = write_anndata(tmp_path / name, compat, layers={"dense": COUNTS.toarray()}, raw=raw)
    with ExitStack() as stack:
        adata = _reading.read_input(path, stack)
        assert not isinstance(adata.layers["dense"], np.ndarray)
        assert not sparse.issparse(adata.raw.X)
        for source in ({"layer": "dense"}, {"use_raw": True}):
            assert st.pp.check_counts(adata, **source).total == COUNTS.sum()


def write_image_files(prefix, suffix=""):
    imsave(buffer := BytesIO(), np.zeros((4, 6, 3)))
    write_bytes(Path(f"{prefix}tissue_lowres_image.png{suffix}"), buffer.getvalue())
    write_lines(Path(f"{prefix}scalefactors_json.json{suffix}"), ['{"tissue_lowres_scalef": 0.5}'])


@pytest.mark.parametrize(
    ("matrix_name", "prefix", "positions_name"),
    [
        ("filtered_feature_bc_matrix.h5", "spatial/", "tissue_positions.csv"),
        ("filtered_feature_bc_matrix.h5", "spatial/", "tissue_positions.parquet"),
        ("raw_feature_bc_matrix/matrix.mtx", "spatial/", "tissue_positions_list.csv"),
        ("raw/matrix.mtx", "raw/spatial/", "tissue_positions.csv"),
        ("V1_filtered_feature_bc_matrix.h5", "spatial/", "tissue_positions.csv"),
        ("GSM1_a-matrix.mtx.gz", "GSM1_a_", "tissue_positions_list.csv.gz"),
    ],
)
def test_visium_has_positions_and_image(tmp_path, matrix_name, prefix, positions_name):
    matrix_path = write_matrix(tmp_path / matrix_name)
    write_image_files(f"{tmp_path}/{prefix}", ".gz" if positions_name.endswith(".gz") else "")
    path = tmp_path / f"{prefix}{positions_name}"
    if path.suffix == ".parquet":
        POSITIONS.to_parquet(path)
    else:
        POSITIONS.to_csv(path, index=False, header="list" not in positions_name)
    for path in (tmp_path, matrix_path):
        adata = read_and_check(path)
        assert_array_equal(adata.obsm["spatial"], COORDINATES)
        (library,) = adata.uns["spatial"].values()
        assert library["images"]["lowres"].shape[:2] == (4, 6)
    for name in ("other.h5", "GSM1_filtered_feature_bc_matrix.h5"):
        assert "spatial" not in read_and_check(write_h5(tmp_path / name)).obsm


def test_xenium_has_centroids_for_every_cell_or_is_rejected(tmp_path):
    write_h5(tmp_path / "cell_feature_matrix.h5")
    cells = pd.DataFrame(COORDINATES, columns=["x_centroid", "y_centroid"]).assign(cell_id=BARCODES)
    cells[::-1].to_parquet(tmp_path / "cells.parquet")
    assert_array_equal(read_and_check(tmp_path).obsm["spatial"], COORDINATES)
    cells[1:].to_csv(tmp_path / "cells.csv.gz", index=False)
    with pytest.raises(ValueError, match=f"cells.csv.gz has no unique .*'{BARCODES[0]}'"):
        read_and_check(tmp_path)


def test_segmented_visium_hd_has_polygon_centers(tmp_path):
    barcodes = [f"cellid_{cell:09}-1" for cell in range(60)]
    write_h5(tmp_path / "filtered_feature_cell_matrix.h5", barcodes=barcodes)
    rings = COORDINATES[:, None] + [[1, 0], [0, 1], [-1, 0], [0, -1], [1, 0]]
    features = [
        {"properties": {"cell_id": cell}, "geometry": {"coordinates": [ring.tolist()]}}
        for cell, ring in enumerate(rings)
    ]
    write_lines(tmp_path / "cell_segmentations.geojson", [json.dumps({"features": features})])
    assert_allclose(read_and_check(tmp_path, barcodes).obsm["spatial"], COORDINATES)


def test_aggr_has_samples_and_their_images(tmp_path):
    barcodes = [f"{barcode[:-1]}{2 - cell // 40}" for cell, barcode in enumerate(BARCODES)]
    write_h5(tmp_path / "filtered_feature_bc_matrix.h5", barcodes=barcodes)
    write_lines(tmp_path / "aggregation.csv", ["library_id,molecule_h5,day", "07,a,1", "B,b,5"])
    POSITIONS.assign(barcode=barcodes[::-1]).to_csv(tmp_path / "aggr_tissue_positions.csv")
    write_image_files(f"{tmp_path}/spatial/B/")
    adata = read_and_check(tmp_path, barcodes)
    assert adata.obs.to_numpy().tolist() == [["B", 5]] * 40 + [["07", 1]] * 20
    assert_array_equal(adata.obsm["spatial"], COORDINATES)
    assert list(adata.uns["spatial"]) == ["B"]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("run/study.h5ad", "study"),
        ("a/outs/filtered_feature_bc_matrix/matrix.mtx.gz", "a"),
        ("run/outs/per_sample_outs/a/count/sample_filtered_feature_bc_matrix.h5", "a"),
        ("a/Solo.out/Gene/filtered", "a"),
        ("a/cell_feature_matrix.h5", "a"),
        ("a/outs/binned_outputs/square_008um/filtered_feature_bc_matrix.h5", "a_square_008um"),
        ("a/DGE_filtered/count_matrix.mtx", "a"),
    ],
)
def test_sample_name_skips_generic_path_components(path, expected):
    assert list_sample_names(Path(path))[0] == expected


@pytest.mark.parametrize("name", ["a.tsv", "a.csv"])
def test_trailing_separator_does_not_shift_counts_to_other_cells(tmp_path, name):
    separator = "," if name == "a.csv" else "\t"
    table = pd.DataFrame(COUNTS.toarray().T, pd.Index(NAMES, name="gene"), BARCODES)
    header, *lines = table.to_csv(sep=separator).splitlines()
    path = write_lines(tmp_path / name, [header, *(line + separator for line in lines)])
    read_and_check(path)
    assert_array_equal(_reading.read_reference(path, ExitStack())[BARCODES], table)


@pytest.mark.parametrize("header", [[], ["# gene," + ",".join(BARCODES)]])
@pytest.mark.parametrize("dtype", [int, float])
def test_first_row_of_counts_is_not_taken_for_a_header(tmp_path, header, dtype):
    lines = pd.DataFrame(COUNTS.toarray().T, IDS, dtype=dtype).to_csv(header=False).splitlines()
    with pytest.raises(ValueError, match="first line must name the columns"):
        read_and_check(write_lines(tmp_path / "a.csv", header + lines))


@pytest.mark.parametrize("has_genes_in_rows", [False, True])
def test_numeric_cell_annotations_are_not_genes(tmp_path, has_genes_in_rows):
    annotations = {"nCount_RNA": 900, "percent.mt": 2.5, "seurat_clusters": 3}
    table = pd.DataFrame(COUNTS.toarray(), BARCODES, NAMES).assign(**annotations)
    (table.T if has_genes_in_rows else table).to_csv(tmp_path / "a.csv")
    obs = read_and_check(tmp_path / "a.csv").obs
    assert (obs.iloc[0].to_dict(), obs["seurat_clusters"].dtype.kind) == (annotations, "i")


def test_row_numbers_before_the_row_names_are_skipped(tmp_path):
    table = pd.DataFrame(COUNTS.toarray().T, NAMES, BARCODES)
    table.reset_index(names="gene").to_csv(path := tmp_path / "a.csv")
    read_and_check(path)
    assert list(_reading.read_reference(path, ExitStack()).index) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        "GSE1_{}_counts.mtx GSE1_{}_counts_barcodes.tsv GSE1_{}_counts_genes.tsv",
        "GSM1_{}.matrix.mtx.gz GSM1_{}_CellNames.txt.gz GSM1_{}-GeneNames.txt.gz",
    ],
)
def test_companion_names_may_differ_in_case_and_separators(tmp_path, names):
    for sample, barcodes in (("s1", BARCODES), ("s10", BARCODES[::-1])):
        matrix_name, cell_name, gene_name = names.replace("{}", sample).split()
        write_lines(tmp_path / cell_name, barcodes)
        write_lines(tmp_path / gene_name, FEATURES)
        read_and_check(write_mtx(tmp_path / matrix_name), barcodes)
    read_and_check(tmp_path / matrix_name.replace("s10", "s1"))


@pytest.mark.parametrize("name", ["aggregation.csv", "aggregation_csv.csv", "aggr.csv"])
def test_aggr_annotations_keep_distinct_labels_and_missing_values(tmp_path, name):
    barcodes = [f"{barcode[:-1]}{1 + cell // 30}" for cell, barcode in enumerate(BARCODES)]
    lines = ["library_id,fragments,mouse,diet,age", "a,path,1.1,fat,NA", "b,path,1.10,,8"]
    write_lines(tmp_path / name, lines)
    write_h5(tmp_path / "filtered_peak_bc_matrix.h5", barcodes=barcodes)
    actual = read_and_check(tmp_path, barcodes).obs.iloc[[0, -1]].astype(object).fillna(-1)
    assert actual.to_numpy().tolist() == [["a", "1.1", "fat", -1], ["b", "1.10", -1, 8]]
    write_h5(tmp_path / "filtered_peak_bc_matrix.h5")
    assert read_and_check(tmp_path).obs.columns.empty


def test_short_header_and_rows_may_all_end_in_a_separator(tmp_path):
    lines = pd.DataFrame(COUNTS.toarray().T, NAMES, BARCODES).to_csv(index_label=False)
    read_and_check(write_lines(tmp_path / "a.csv", lines.splitlines(), ",\n"))


def test_space_separated_labels_are_rejected(tmp_path):
    write_matrix(tmp_path / "matrix.mtx")
    write_lines(tmp_path / "features.tsv", [f'"{n}" "{name}"' for n, name in enumerate(NAMES)])
    with pytest.raises(ValueError, match="must be separated by"):
        read_and_check(tmp_path)


def test_renamed_h5_has_positions_only_if_it_is_the_only_matrix(tmp_path):
    write_lines(tmp_path / "spatial/tissue_positions.csv", [POSITIONS.to_csv(index=False)])
    assert_array_equal(read_and_check(write_h5(tmp_path / "a.h5")).obsm["spatial"], COORDINATES)
    assert "spatial" not in read_and_check(write_h5(tmp_path / "b.h5")).obsm
