import json
import sys

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import sctopics as st

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="HOMER needs Unix")

RESULTS = (
    "Motif Name\tConsensus\tP-value\tLog P-value\tq-value (Benjamini)\t"
    "# of Target Sequences with Motif(of 3)\t% of Target Sequences with Motif\t"
    "# of Background Sequences with Motif(of 50)\t% of Background Sequences with Motif\n"
    "Made-up(bZIP)/Homer\tTGACTCA\t1e-4\t-1.050e+01\t0.0100\t2.0\t66.67%\t4.5\t9.00%\n"
)
# Like HOMER, it reports an unknown genome on stderr and still exits with 0.
FAKE_HOMER = """\
import json, pathlib, shutil, sys
here, (bed, genome, out, *options) = pathlib.Path(__file__).parent, sys.argv[1:]
if genome != "hg38":
    print(f"!!!!Genome {genome} not found", file=sys.stderr)
    sys.exit(3 if genome == "crash" else 0)
assert pathlib.Path(bed).is_file()
pathlib.Path(out, "options.json").write_text(json.dumps(options))
shutil.copyfile(here / "results.txt", pathlib.Path(out, "knownResults.txt"))
"""
NAMES = [
    "chr1:100-200",
    "1-300-400",
    "chrUn_KI270742v1_500_600",
    *(f"chr2:{n}00-{n}50" for n in range(1, 8)),
]


@pytest.fixture
def homer(tmp_path):
    program = tmp_path / "findMotifsGenome.pl"
    program.write_text(f"#!{sys.executable}\n{FAKE_HOMER}")
    program.chmod(0o755)
    (tmp_path / "results.txt").write_text(RESULTS)
    output = tmp_path / "my results"

    def run(adata, topic="open", **options):
        defaults = {"genome": "hg38", "executable": program, "output_dir": output}
        return st.tl.motif_enrichment(adata, topic, **defaults | options)

    run.read_output = lambda name: (output / name).read_text()
    run.read_bed = lambda name: [line.split("\t") for line in run.read_output(name).splitlines()]
    return run


@pytest.fixture
def peaks():
    """The first three regions are upregulated in one group, the next three downregulated."""
    counts = np.repeat(
        [[30, 20, 10, 1, 1, 1, 5, 5, 5, 5], [1, 1, 1, 20, 20, 20, 5, 5, 5, 5]], 30, 0
    )
    adata = ad.AnnData(counts, var=pd.DataFrame(index=NAMES))
    adata.obs["group"] = ["open"] * 30 + ["other"] * 30
    st.tl.fit_groups(adata, "group")
    st.tl.differential_expression(adata)
    return adata


def test_upregulated_regions_are_passed_as_bed(homer, peaks):
    table = homer(peaks)
    assert homer.read_bed("regions.bed") == [
        ["chr1", "100", "200", "region0", "0", "+"],
        ["1", "300", "400", "region1", "0", "+"],
        ["chrUn_KI270742v1", "500", "600", "region2", "0", "+"],
    ]
    assert json.loads(homer.read_output("options.json"))[:4] == ["-len", "8,10,12", "-size", "200"]
    expected = ["Made-up(bZIP)/Homer", "TGACTCA", np.exp(-10.5), -10.5, 0.01, 2, 66.67, 4.5, 9]
    assert table.iloc[0].tolist() == expected


def test_positions_select_and_background_options(homer, peaks):
    peaks = peaks[:, ::-1].copy()
    peaks.var = peaks.var.assign(chrom=7, start=np.arange(1, 11) * 100.0, end=5000)
    homer(
        peaks,
        positions=["chrom", "start", "end"],
        one_based=True,
        select=lambda table: table["lfc"] > 0.5,
        background="regions",
        options=["-size", "given"],
    )
    assert [row[:3] for row in homer.read_bed("regions.bed")] == [
        ["7", s, "5000"] for s in ("799", "899", "999")
    ]
    assert len(homer.read_bed("background.bed")) == 7
    assert json.loads(homer.read_output("options.json"))[:3] == ["-size", "given", "-bg"]
    homer(peaks, select=lambda table: table["rank"] == 1)
    assert [row[:3] for row in homer.read_bed("regions.bed")] == [["chr1", "100", "200"]]


@pytest.mark.parametrize("fold_change", [1, 4])
def test_default_selection_is_extended_or_raises_without_signal(homer, fold_change):
    """In 600 of 3,000 regions, a quarter of the cells have a few more counts than the rest."""
    means = np.full((200, 3000), 0.03)
    means[:50, :600] *= fold_change
    adata = ad.AnnData(np.random.default_rng(0).poisson(means))
    adata.var_names = [f"1-{start}0-{start}5" for start in range(1, 3001)]
    adata.obs["group"] = ["open"] * 50 + ["other"] * 150
    st.tl.fit_groups(adata, "group")
    st.tl.differential_expression(adata)
    if fold_change == 1:
        with pytest.raises(ValueError, match="too few for motif enrichment"):
            homer(adata)
        return
    homer(adata, max_lfsr=0.05)
    n_significant = len(homer.read_bed("regions.bed"))
    homer(adata)
    starts = np.array([int(row[1]) for row in homer.read_bed("regions.bed")])
    assert n_significant < 400 < len(starts) <= 500
    assert np.mean(starts <= 6000) > 0.7


def test_real_peaks_and_real_homer_output(homer, real, shared, tmp_path):
    (tmp_path / "results.txt").write_bytes(
        (shared / "data" / "homer_knownResults.txt").read_bytes()
    )
    adata = real("granja_atac")
    adata = adata[adata.X.sum(axis=1).A1 > 0].copy()
    st.tl.fit_topics(adata, 3)
    st.tl.differential_expression(adata, inference="conditional")
    table = homer(adata, "k1", select=lambda table: table["rank"] <= 50)
    assert (
        len(
            {"{}:{}-{}".format(*row) for row in homer.read_bed("regions.bed")}
            & set(adata.var_names)
        )
        == 50
    )
    assert table.iloc[0, [0, 3, 5, 6]].tolist() == ["CRE(bZIP)/Promoter/Homer", -10.73, 41, 6.49]
    assert table.select_dtypes(float).shape[1] == 7
    assert table["pvalue"].between(0, 1).all()


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"executable": "no-such-homer.pl"}, FileNotFoundError, "Install HOMER"),
        ({"genome": "hg0"}, RuntimeError, "(?s)no knownResults.*Genome hg0 not found"),
        ({"genome": "crash"}, RuntimeError, "exit status 3"),
        ({"genome": "my genome.fa"}, ValueError, "passes its arguments to a shell"),
        ({"options": "-size $SIZE"}, ValueError, "passes its arguments to a shell"),
        ({"max_lfsr": 0}, ValueError, "No region is selected"),
        ({"select": lambda table: table["lfc"]}, ValueError, "True or False"),
        ({"positions": ["a", "b", "c"]}, ValueError, "no column 'a'"),
        ({"topic": "k9"}, ValueError, "'open', 'other'"),
    ],
)
def test_failure_raises_despite_previous_output(homer, peaks, options, error, match):
    homer(peaks)
    with pytest.raises(error, match=match):
        homer(peaks, **options)


@pytest.mark.parametrize("name", ["CD79A", "chr1:200-100"])
def test_invalid_region_name_raises(homer, peaks, name):
    peaks.var_names = [name, *NAMES[1:]]
    with pytest.raises(ValueError, match=f"'{name}'.*positions="):
        homer(peaks)


@pytest.mark.parametrize("text", ["", "a\tb\n1\t2\n", RESULTS.splitlines()[0]])
def test_malformed_results_file_raises(homer, peaks, tmp_path, text):
    (tmp_path / "results.txt").write_text(text)
    with pytest.raises(RuntimeError, match="knownResults"):
        homer(peaks)
