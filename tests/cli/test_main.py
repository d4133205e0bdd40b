import signal

import anndata as ad
import h5py
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import sctopics as st
from sctopics.__main__ import main
from sctopics._cli import _reading
from sctopics._cli._options import format_as_options


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def skip_report(monkeypatch):
    """Skip the slowest output, for tests of the other outputs."""
    monkeypatch.setattr(st.pl, "report", lambda *_, **__: None)


def write_log_normalized(path, *layers, raw=False):
    """Save log values in X, with the counts in the layers or .raw. Return the counts."""
    counts = st.datasets.simulate_lda(60, 40, 2).X.toarray()
    adata = ad.AnnData(counts, layers=dict.fromkeys(layers, counts))
    adata.obs_names = pd.Index([f"cell{cell}" for cell in range(60)], dtype="string")
    adata.var["symbol"] = [f"S{gene}" for gene in range(40)]
    if raw:
        adata.raw = adata.copy()
    adata.X = np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True))
    adata.write_h5ad(path)
    return counts


def test_example_run_prints_markers_and_writes_tables_and_plots(tmp_path, capsys):
    assert main(["-k", "6"]) == 0
    directory = tmp_path / "sctopics_results" / "pbmc68k"
    result = ad.read_h5ad(directory / "topics.h5ad")
    top_genes = pd.read_csv(directory / "top_genes.csv")
    pd.testing.assert_frame_equal(top_genes, st.get.top_genes(result), check_dtype=False)
    assert {"CD3D", "GNLY", "MS4A1"} <= set(top_genes.to_numpy().ravel())
    printed = capsys.readouterr().out
    assert all(", ".join(top_genes[topic]) in printed for topic in top_genes)
    table = pd.read_csv(directory / "differential_expression.csv")
    np.testing.assert_allclose(table["z"], st.get.differential_expression(result)["z"], rtol=1e-6)
    for name in ("structure.png", "volcano.png"):
        assert len(np.unique(plt.imread(directory / name))) > 20
    page = (directory / "report.html").read_text(encoding="utf-8")
    assert all(word in page for word in ("pbmc68k", "bulk_labels", *top_genes.iloc[0]))
    assert ad.read_h5ad(directory / "programs.h5ad").shape == (6, result.n_vars)
    assert len(list(directory.glob("[!.]*"))) == 7


@pytest.mark.parametrize(
    ("layers", "raw", "layer"),
    [(["unspliced", "counts"], True, "counts"), (["umi"], False, "umi"), ([], True, None)],
)
@pytest.mark.usefixtures("skip_report")
def test_counts_are_read_from_layer_or_raw_if_x_is_log_normalized(
    tmp_path, capsys, layers, raw, layer
):
    path = tmp_path / "cells.h5ad"
    counts, original = write_log_normalized(path, *layers, raw=raw), path.read_bytes()
    assert main([str(path), "-k", "2"]) == 0
    assert pd.read_csv("sctopics_results/cells/top_genes.csv")["k1"].str.startswith("S").all()
    assert path.read_bytes() == original
    result = ad.read_h5ad(tmp_path / "sctopics_results" / "cells" / "topics.h5ad")
    assert result.uns["topics"]["params"].get("layer") == layer
    np.testing.assert_allclose(result.obs["topics_size_factor"], counts.sum(axis=1), rtol=1e-2)
    assert f"read from {f'layers[{layer!r}]' if layer else 'raw.X'}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("layers", "arguments", "message"),
    [
        (["spliced", "unspliced"], [], "pass --layer 'spliced'"),
        ([], [], "looks log-normalised"),
        (["counts"], ["--layer", "umi"], "no layer 'umi'"),
        (["counts"], ["--groupby", "kind"], "no column 'kind'"),
        (["counts"], ["--gene-symbols", "name"], "no column 'name'"),
        (["counts"], ["-k", "50"], "--n-topics 50 is more than"),
        (["counts"], ["--output", "."], "would replace 'topics.h5ad'"),
    ],
)
def test_invalid_option_prints_error_and_writes_nothing(
    tmp_path, capsys, layers, arguments, message
):
    path = tmp_path / "topics.h5ad"
    write_log_normalized(path, *layers)
    original = path.read_bytes()
    assert main([path.name, *arguments]) == 1
    assert message in capsys.readouterr().err
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [path]
    assert path.read_bytes() == original


def write_study(path):
    """Save 8 samples whose second topic doubles with treatment, with names to escape."""
    rng = np.random.default_rng(0)
    sample = np.arange(240) // 30
    proportions = rng.beta(np.where(sample < 4, 2, 4), np.where(sample < 4, 8, 6))
    rates = np.c_[1 - proportions, proportions] @ np.kron(np.eye(2), np.ones(15))
    adata = ad.AnnData(rng.poisson(40 * rates + 0.1).astype(np.float32))
    adata.obs["mouse"], adata.obs["drug"] = sample, np.where(sample < 4, "vehicle", "drug")
    adata.var_names = ["mt-Co1", "Mt1", "=1+1", "\x1b[2J", *(f"G{gene}" for gene in range(4, 30))]
    adata.write_h5ad(path)
    with h5py.File(path, "r+") as file:
        file.move("obs/drug", "obs/drug_/vehicle")
        file["obs"].attrs["column-order"] = ["mouse", "drug_/vehicle"]


CONDITION_OPTIONS = [
    "--condition",
    "drug_/vehicle",
    "--sample-key",
    "mouse",
    "--reference",
    "vehicle",
]


@pytest.mark.filterwarnings("default:So that anndata")
def test_study_is_fitted_tested_and_projected(tmp_path, capsys, request):
    write_study("cells.h5ad")
    assert (
        main(["cells.h5ad", "-k", "2", "-o", "fit", "--exclude-genes", "MT-", *CONDITION_OPTIONS])
        == 0
    )
    assert "vehicle" in (tmp_path / "fit/report.html").read_text(encoding="utf-8")
    printed = capsys.readouterr()
    assert "Excluding 1 genes: 'mt-Co1'" in printed.out
    assert "\x1b" not in printed.out
    fit = ad.read_h5ad("fit/topics.h5ad")
    assert list(fit.var_names[fit.varm["topics"].sum(axis=1) == 0]) == ["mt-Co1"]
    treated_topic = fit.varm["topics"].loc["G29"].idxmax()
    tests = pd.read_csv("fit/differential_abundance.csv", index_col="topic")
    assert tests.loc[treated_topic, "effect"] == pytest.approx(1, abs=0.4)
    assert "'=1+1" in set(pd.read_csv("fit/differential_expression.csv")["gene"])

    assert main(["cells.h5ad", "--project", "fit/programs.h5ad", "-o", "fit"]) == 1
    assert "would replace 'programs.h5ad'" in capsys.readouterr().err
    request.getfixturevalue("skip_report")
    assert (
        main(
            [
                "cells.h5ad",
                "--project",
                "fit/programs.h5ad",
                "--key-added",
                "old",
                *CONDITION_OPTIONS,
            ]
        )
        == 0
    )
    projected = ad.read_h5ad("sctopics_results/cells/topics.h5ad")
    np.testing.assert_allclose(projected.obsm["old"], fit.obsm["topics"], atol=0.02)


@pytest.fixture
def skip_plots(monkeypatch, skip_report):
    for name in ("structure", "volcano"):
        monkeypatch.setattr(st.pl, name, lambda *_, **__: plt.figure(figsize=(1, 1)))


@pytest.mark.usefixtures("skip_plots")
def test_project_selects_the_fit_of_the_previous_run(capsys):
    def project(path, *arguments):
        assert main(["cells.h5ad", "--project", path, "-o", "out", *arguments]) == 0
        return ad.read_h5ad("out/programs.h5ad").n_obs

    adata = st.datasets.simulate_lda(60, 40, 3)
    adata.write_h5ad("cells.h5ad")
    st.tl.fit_topics(adata, 2)
    adata.write_h5ad("fitted.h5ad")
    assert main(["fitted.h5ad", "-k", "3", "--key-added", "fine", "-o", "fit"]) == 0
    assert project("fit/topics.h5ad") == 3
    assert project("fit/topics.h5ad", "--project-key", "topics") == 2
    st.tl.fit_topics(adata, 3, key_added="fine")
    adata.write_h5ad("fitted.h5ad")
    assert main(["cells.h5ad", "--project", "fitted.h5ad", "--key-added", "new"]) == 1
    assert "Pass one as --project-key" in capsys.readouterr().err


@pytest.mark.usefixtures("skip_plots")
@pytest.mark.filterwarnings("default:.*this run writes to")
def test_project_reads_a_table_and_equal_file_names_get_distinct_outputs(tmp_path):
    rates = pd.DataFrame(np.kron(np.eye(2), np.ones(15)) + 0.01, ["T", "B"]).add_prefix("G")
    rates.to_csv("programs.csv")
    for name in rates.index:
        (tmp_path / name).mkdir()
        counts = np.random.default_rng(0).poisson(20 * rates.loc[[name] * 30])
        ad.AnnData(counts, var=rates.T[[]]).write_h5ad(f"{name}/cells.h5ad")
        assert main([f"{name}/cells.h5ad", "--project", "programs.csv"]) == 0
    for index, name in enumerate(["cells", "B_cells"]):
        result = ad.read_h5ad(f"sctopics_results/{name}/topics.h5ad")
        assert result.obsm["topics"].iloc[:, index].mean() > 0.95


@pytest.mark.usefixtures("skip_plots")
@pytest.mark.filterwarnings("default:.*empty droplets")
@pytest.mark.parametrize("max_bytes", [2**29, 100])
@pytest.mark.filterwarnings("default:.*cells have no counts")
def test_empty_droplets_are_excluded(monkeypatch, capsys, max_bytes):
    monkeypatch.setattr(_reading, "MAX_IN_MEMORY_BYTES", max_bytes)
    cell_rates = 20 * np.kron(np.eye(2), np.ones((50, 15))) + 1
    counts = np.random.default_rng(0).poisson(np.r_[np.full((900, 30), 0.1), cell_rates])
    counts = sparse.csr_matrix(counts)
    ad.AnnData(counts, layers={"dense": counts.toarray()}, raw={"X": counts}).write_h5ad("raw.h5ad")
    ad.AnnData(counts.log1p(), layers={"umi": counts}).write_h5ad("layer.h5ad")
    assert main(["layer.h5ad", "-k", "2", "-o", "out"]) == 0
    assert "900 of 1,000 barcodes" in capsys.readouterr().err
    assert main(["raw.h5ad", "-k", "2", "-o", "out"]) == 0
    assert "900 of 1,000 barcodes" in capsys.readouterr().err
    np.testing.assert_array_equal(
        ad.read_h5ad("out/topics.h5ad").layers["dense"], counts[900:].toarray()
    )
    assert main(["raw.h5ad", "-k", "2", "-o", "out", "--keep-all"]) == 0
    assert "empty droplets" not in capsys.readouterr().err
    assert ad.read_h5ad("out/topics.h5ad").n_obs == 1000


@pytest.mark.usefixtures("skip_report")
def test_n_topics_is_selected_by_default_and_can_be_one(tmp_path, capsys):
    write_log_normalized("cells.h5ad", "counts")
    assert main(["cells.h5ad", "-o", "out"]) == 0
    assert ad.read_h5ad("out/programs.h5ad").n_obs == 2

    noise = ad.AnnData(np.random.default_rng(0).poisson(2, (200, 100)))
    noise.obs["day"], noise.obs["lane"] = np.arange(200) % 2, np.arange(200) // 100
    noise.write_h5ad("noise.h5ad")
    batches = ["--batch-key", "day", "--batch-key", "lane"]
    assert main(["noise.h5ad", "-o", "out", "--estimator", "mle", *batches]) == 0
    assert "With one topic" in capsys.readouterr().out
    params = ad.read_h5ad("out/topics.h5ad").uns["topics"]["params"]
    assert (params["estimator"], list(params["batch_key"])) == ("mle", ["day", "lane"])
    assert not (tmp_path / "out/differential_expression.csv").exists()


@pytest.mark.usefixtures("skip_report")
@pytest.mark.filterwarnings("default:.*saved without")
def test_fit_is_saved_if_differential_expression_raises(capsys):
    ad.AnnData(np.random.default_rng(0).poisson(np.eye(2).repeat(9, 1) * 50)).write_h5ad("a.h5ad")
    assert main(["a.h5ad", "-k", "2", "-o", "out"]) == 0
    assert "saved without this step" in capsys.readouterr().err
    assert ad.read_h5ad("out/topics.h5ad").obsm["topics"].shape == (2, 2)


@pytest.mark.usefixtures("skip_report")
def test_topics_are_labelled_from_gmt_with_bom_and_crlf(tmp_path, capsys):
    pytest.importorskip("decoupler", reason="needs the annotate extra")
    rng = np.random.default_rng(0)
    genes = 1 + 9 * (np.arange(200) // 10 == np.arange(2)[:, None])
    adata = ad.AnnData(rng.poisson(rng.dirichlet([0.3, 0.3], 100) @ genes))
    adata.var_names = [f"G{gene}" for gene in range(200)]
    adata.write_h5ad("cells.h5ad")
    sets = {"=first": adata.var_names[:10], "second": adata.var_names[10:20]}
    lines = ["\t".join([name, "", *members, "\r\n\r\n"]) for name, members in sets.items()]
    (tmp_path / "sets.gmt").write_bytes("".join(lines).encode("utf-8-sig"))
    assert main(["cells.h5ad", "-k", "2", "--gene-sets", "sets.gmt", "-o", "out"]) == 0
    top_genes = pd.read_csv("out/top_genes.csv")
    assert set(top_genes["'=first"]) == set(sets["=first"])
    assert ", ".join(top_genes["second"]) in capsys.readouterr().out


@pytest.mark.filterwarnings("default:So that anndata")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*CONDITION_OPTIONS, "--reference", "placebo"], "'placebo'"),
        ([*CONDITION_OPTIONS, "--covariates", "age"], "no column 'age'"),
        (["--exclude-genes", "."], "matches every gene"),
        (["--gene-sets", "sets.gmt"], "sets.gmt"),
        (["--sample-key", "rat"], "no column 'rat'"),
        (["--n-jobs", "0"], "--n-jobs must be"),
        (["--project", "cells.h5ad"], "topics"),
    ],
)
def test_downstream_options_are_validated_before_the_fit(monkeypatch, capsys, arguments, message):
    write_study("cells.h5ad")
    monkeypatch.setattr(st.tl, "fit_topics", lambda *_, **__: pytest.fail("fit_topics was called."))
    assert main(["cells.h5ad", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.usefixtures("skip_report")
def test_large_counts_stay_on_disk_and_full_disk_preserves_results(tmp_path, monkeypatch, capsys):
    def read_tree():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    monkeypatch.setattr(_reading, "MAX_IN_MEMORY_BYTES", 100)
    write_log_normalized("cells.h5ad", "counts")
    assert main(["cells.h5ad", "-k", "2"]) == 0
    result = ad.read_h5ad("sctopics_results/cells/topics.h5ad")
    assert result.X is None
    assert len(st.get.differential_expression(result)) == 2 * 40

    resource, original = pytest.importorskip("resource"), read_tree()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        status = main(["cells.h5ad", "-k", "2", "--rng", "1"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert "Could not write to sctopics_results" in capsys.readouterr().err
    assert read_tree() == original


@pytest.mark.parametrize(
    ("raise_fault", "status", "message"),
    [
        (lambda: signal.raise_signal(signal.SIGTERM), 130, "Interrupted"),
        (lambda: {}["surprise"], 1, "KeyError: 'surprise'"),
        (lambda: np.empty(2**58, np.uint8), 1, "Out of memory"),
    ],
)
def test_exception_or_signal_sets_message_and_exit_status(
    tmp_path, monkeypatch, capsys, raise_fault, status, message
):
    write_log_normalized("cells.h5ad", "counts")
    monkeypatch.setattr(st.tl, "fit_topics", lambda *_, **__: raise_fault())
    assert main(["cells.h5ad", "-o", "out"]) == status
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["cells.h5ad"]


def test_format_as_options_replaces_only_parameter_names():
    message = "Pass use_raw=True or layer='n_jobs', or another key_added. A layer, tl.n_topics."
    expected = "Pass --use-raw or --layer 'n_jobs', or another --key-added. A layer, tl.n_topics."
    assert format_as_options(message) == expected


def test_missing_or_invalid_input_prints_error(tmp_path, capsys):
    assert main(["cells.h5ad"]) == 1
    assert "There is no file cells.h5ad" in capsys.readouterr().err
    assert main([str(tmp_path)]) == 1
    assert "could not be read: it has no matrix.mtx" in capsys.readouterr().err
