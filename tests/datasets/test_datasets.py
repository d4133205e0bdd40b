import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sctopics as st
from sctopics.datasets import _pbmc_facs

# R's save() of a list laid out like fastTopics' pbmc_facs, with made-up counts.
RDATA_BYTES = (Path(__file__).parents[1] / "data" / "tiny_pbmc_facs.RData").read_bytes()


def test_pbmc68k_has_valid_counts_and_marker_genes():
    adata = st.datasets.pbmc68k_counts()
    assert (adata.shape, adata.X.format, adata.X.dtype) == ((700, 765), "csr", np.float32)
    assert st.pp.check_counts(adata).ok
    assert (
        adata.to_df()["CD79A"].groupby(adata.obs["bulk_labels"], observed=True).mean().idxmax()
        == "CD19+ B"
    )
    assert adata.obsm["X_umap"].shape == (700, 2)


@pytest.fixture
def server(monkeypatch):
    pytest.importorskip("rdata")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.n_requests += 1
            self.send_response(self.server.status)
            self.end_headers()
            self.wfile.write(self.server.body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.n_requests, server.status, server.body = 0, 200, RDATA_BYTES
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(_pbmc_facs, "_URL", f"http://127.0.0.1:{server.server_port}/x.RData")
        monkeypatch.setattr(_pbmc_facs, "_CHECKSUM", f"md5:{hashlib.md5(RDATA_BYTES).hexdigest()}")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_pbmc_facs_is_downloaded_once_and_decoded(server, tmp_path):
    adata = st.datasets.pbmc_facs(cache_dir=tmp_path)
    held_out = st.datasets.pbmc_facs(split="test", cache_dir=tmp_path)
    assert server.n_requests == 1
    assert (adata.X.format, adata.X.dtype) == ("csr", np.float32)
    assert_array_equal(adata.X.toarray(), (np.arange(1, 31) * 7 % 4).reshape(5, 6).T)
    assert adata.obs["subpop"].tolist() == ["B cell", "T cell"] * 3
    assert adata.var["symbol"].to_dict() == {f"ENSG{n}": s for n, s in enumerate("ABBCD", 1)}
    assert held_out.obs_names.tolist() == ["held1", "held2"]
    adata.write_h5ad(tmp_path / "saved.h5ad")


def test_corrupt_cache_is_downloaded_again(server, tmp_path):
    (tmp_path / "pbmc_facs.RData").write_bytes(RDATA_BYTES[:100])
    assert st.datasets.pbmc_facs(cache_dir=tmp_path).shape == (6, 5)


@pytest.mark.parametrize(
    ("status", "error", "match"),
    [(200, ValueError, "MD5 hash"), (404, OSError, "Could not download.*pbmc68k_counts")],
)
def test_failed_download_raises_and_is_not_cached(server, tmp_path, status, error, match):
    server.status, server.body = status, RDATA_BYTES[:-1]
    with pytest.raises(error, match=match):
        st.datasets.pbmc_facs(cache_dir=tmp_path)
    assert not list(tmp_path.iterdir())
