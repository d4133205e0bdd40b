"""Dask arrays, under the threaded scheduler and on worker processes."""

import os
from unittest.mock import Mock

import numpy as np
import pytest

import sctopics as st
from sctopics._core.matrix.distributed import ClusterCounts, _compute_block_groups
from tests.helpers.simulated import fit_in_place, get_stored_loglik, simulate_mixtures

dask_array = pytest.importorskip("dask.array", reason="needs the dask extra")
distributed = pytest.importorskip("distributed", reason="needs the dask extra")
psutil = pytest.importorskip("psutil", reason="comes with the dask extra")

# Closing a cluster leaves sockets and pipes to the garbage collector.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        cluster.get_client() as client,
    ):
        yield client


def convert_to_dask(adata, chunks=(30, -1), dense=False):
    adata.X = dask_array.from_array(adata.X.toarray() if dense else adata.X, chunks, asarray=False)
    return adata


def test_threaded_scheduler_fit_is_bit_identical():
    import dask

    with dask.config.set(scheduler="threads"):
        actual = fit_in_place(convert_to_dask(simulate_mixtures(), (30, 50)))
    np.testing.assert_array_equal(
        actual.obsm["topics"], fit_in_place(simulate_mixtures()).obsm["topics"]
    )


@pytest.mark.parametrize(
    ("chunks", "dense", "options"),
    [
        ((30, -1), False, {"n_init": 2}),
        ((7, 50), False, {"mask_var": np.arange(120) > 9}),
        ((200, 50), True, {"batch_key": "batch"}),
    ],
)
def test_cluster_fit_reaches_the_local_likelihood(client, chunks, dense, options):
    adata = simulate_mixtures()
    adata.obs["batch"] = np.arange(200) % 2
    options = options | {"estimator": "mle"}
    expected = get_stored_loglik(fit_in_place(adata.copy(), **options))
    with distributed.get_task_stream(client) as stream:
        fit_in_place(convert_to_dask(adata, chunks, dense), **options)
    assert get_stored_loglik(adata) == pytest.approx(expected, rel=1e-5)
    assert sum("sctopics-map" in str(task["key"]) for task in stream.data) > 10
    assert st.get.loglik(adata).sum() == pytest.approx(get_stored_loglik(adata), rel=1e-9)


def test_cluster_robust_iterations_match_local_iterations(client):
    # Rounding decides the iteration at which a fit stops, so compare a fixed number of them.
    options = {"batch_key": "batch", "max_iter": 5, "tol": 0}
    local, remote = simulate_mixtures(), convert_to_dask(simulate_mixtures())
    for adata in (local, remote):
        adata.obs["batch"] = np.arange(200) % 2
        fit_in_place(adata, init=adata.obsm["true"] + 0.2, **options)
    np.testing.assert_allclose(remote.obsm["topics"], local.obsm["topics"], atol=1e-3)


def test_cluster_lda_projection_and_de_match_local_results(client):
    local, remote = simulate_mixtures(), convert_to_dask(simulate_mixtures())
    for adata in (local, remote):
        st.tl.fit_lda(adata, 3, key_added="lda")
        st.tl.project(adata, local, key="lda", key_added="topics")
        st.tl.differential_expression(adata, inference="conditional")
        st.tl.check_model(adata)
    np.testing.assert_allclose(remote.obsm["topics"], local.obsm["topics"], atol=1e-3)
    tables = [
        st.get.differential_expression(adata).sort_values(["topic", "gene"])
        for adata in (local, remote)
    ]
    np.testing.assert_allclose(tables[0]["rate"], tables[1]["rate"], atol=1e-4)


def test_map_reduce_uses_one_task_per_worker(client, monkeypatch):
    monkeypatch.setattr("sctopics._core.matrix.distributed._MAX_BLOCK_CELLS", 16)
    adata = simulate_mixtures()
    counts = ClusterCounts(client, convert_to_dask(adata.copy()).X, None, False)
    codes = np.arange(200) % 3
    with distributed.get_task_stream(client) as stream:
        totals = counts.compute_group_totals(codes, 3)
    np.testing.assert_allclose(totals, adata.X.T @ np.eye(3)[codes])
    map_tasks = [task for task in stream.data if "sctopics-map" in str(task["key"])]
    assert (len(counts.block_slices), len(map_tasks)) == (14, 2)
    assert counts.take(np.arange(5, 199)).total == adata.X[5:199].sum()


@pytest.mark.parametrize(
    ("by_address", "direct_to_workers", "expected"),
    [(True, None, False), (True, True, True), (False, None, True), (False, False, False)],
)
def test_client_connects_to_workers_only_if_known_reachable(
    client, monkeypatch, by_address, direct_to_workers, expected
):
    # Behind a port forward, the client has only a loopback address of the scheduler.
    target = client.scheduler.address if by_address else client.cluster
    gather_from_workers = Mock(wraps=distributed.client.gather_from_workers)
    monkeypatch.setattr(distributed.client, "gather_from_workers", gather_from_workers)
    adata = simulate_mixtures()
    with distributed.Client(target, direct_to_workers=direct_to_workers) as second_client:
        counts = ClusterCounts(second_client, convert_to_dask(adata.copy()).X, None, False)
        gather_from_workers.reset_mock()
        assert counts.compute_group_totals(np.zeros(200, int), 1).sum() == adata.X.sum()
    assert gather_from_workers.called == expected


# Hypothesis cannot be used here: it warns when the cluster's threads draw random numbers.
@pytest.mark.parametrize("n_threads", [1, 2, 9])
@pytest.mark.parametrize("n_blocks", [1, 5, 200])
def test_block_groups_partition_the_blocks_with_balanced_cost(n_blocks, n_threads):
    block_nnz = np.random.default_rng(n_blocks).lognormal(1, 2, n_blocks).astype(int).tolist()
    groups = _compute_block_groups(block_nnz, n_threads)
    assert [size for group in groups for size in block_nnz[group]] == block_nnz
    costs = np.add(block_nnz, 1)
    assert all(0 < costs[group].sum() <= costs.sum() / n_threads + costs.max() for group in groups)


def test_invalid_value_in_the_last_chunk_is_reported(client):
    adata = simulate_mixtures()
    adata.X.data[-1] = -1
    with pytest.raises(ValueError, match=r"negative .*cell '199'"):
        fit_in_place(convert_to_dask(adata))


def test_fit_is_unchanged_after_a_worker_is_killed(client, monkeypatch):
    def fit_proportions():
        adata = convert_to_dask(simulate_mixtures())
        return fit_in_place(adata, init=adata.obsm["true"] + 0.2, max_iter=5, tol=0).obsm["topics"]

    expected, map_reduce, calls = fit_proportions(), ClusterCounts.map_reduce_blocks, []

    def map_reduce_and_kill_worker(counts, *arguments, **options):
        calls.append(None)
        if len(calls) == 6:
            keys_by_worker = client.has_what()
            busiest_worker = max(keys_by_worker, key=lambda worker: len(keys_by_worker[worker]))
            psutil.Process(client.run(os.getpid)[busiest_worker]).kill()
        return map_reduce(counts, *arguments, **options)

    monkeypatch.setattr(ClusterCounts, "map_reduce_blocks", map_reduce_and_kill_worker)
    np.testing.assert_array_equal(fit_proportions(), expected)
    assert len(calls) > 6
