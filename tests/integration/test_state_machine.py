"""After any sequence of changes to an AnnData, each reader returns correct values or raises.

Every name contains its cell's or gene's original index. Each stored result is read back at once
and recorded under those indices. A later value is correct if it is a subset of a single record.
"""

import re
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from hypothesis import HealthCheck, settings
from hypothesis import strategies as hs
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from scipy import sparse

import sctopics as st
from tests.helpers.stored_fits import write_and_read

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
N_CELLS, N_GENES = 36, 24
SEEDS, AXES = hs.integers(0, 9), hs.sampled_from([0, 1])


def parse_indices(names):
    return pd.Index([int(re.match(r"[cg](\d+)", name)[1]) for name in names])


def index_rows(table):
    return table.set_axis(parse_indices(table.index))


def read_counts(adata):
    return index_rows(index_rows(adata.to_df()).T).T


def read_rates(adata):
    """Return the expected counts, which depend on both factors of the fit."""
    rates = index_rows(index_rows(st.get.expected_counts(adata)).T).T
    return rates.loc[:, rates.any()]


def read_log_fold_changes(adata):
    return index_rows(st.get.differential_expression(adata, "k1").set_index("gene")[["lfc"]])


READERS = {
    "fit": read_rates,
    "de": read_log_fold_changes,
    "check_cells": lambda adata: index_rows(st.get.check_model(adata).cells),
    "check_genes": lambda adata: index_rows(st.get.check_model(adata).genes),
    "da": lambda adata: st.get.differential_abundance(adata)[["effect"]],
}


class Record(NamedTuple):
    """A reader's table directly after writing, with the rates and counts at that time."""

    table: pd.DataFrame
    rates: pd.DataFrame
    counts: pd.DataFrame


def is_subtable(subtable, table):
    if not (subtable.index.isin(table.index).all() and subtable.columns.isin(table.columns).all()):
        return False
    expected = table.loc[subtable.index, subtable.columns]
    return np.allclose(subtable, expected, rtol=1e-5, equal_nan=True)


def take_rows(adata, axis, rows):
    return (adata[:, rows] if axis else adata[rows]).copy()


def read_valid_tables(adata):
    """Return the table of each reader that does not raise. An error must name a remedy."""
    tables = {}
    for name, read in READERS.items():
        try:
            tables[name] = read(adata)
        except ValueError as error:
            if not re.search(r"Run tl\.|cannot be aligned", str(error)):
                raise
    return tables


class StoredResultsMachine(RuleBasedStateMachine):
    snapshots = Bundle("snapshots")

    def __init__(self, directory, outcome_counts):
        super().__init__()
        self.directory, self.outcome_counts = directory, outcome_counts
        rng = np.random.default_rng(0)
        rates = rng.dirichlet([1, 1], N_CELLS) @ rng.gamma(1, 20, (2, N_GENES))
        counts = rng.poisson(rates) * rng.uniform(0.9, 1, rates.shape)
        self.adata = ad.AnnData(sparse.csr_matrix(counts, dtype=np.float32))
        self.adata.obs_names = [f"c{index}" for index in range(N_CELLS)]
        self.adata.var_names = [f"g{index}" for index in range(N_GENES)]
        self.records = {name: [] for name in READERS}
        # The readers that succeeded before the last rule, and whether they must still succeed.
        self.valid_readers, self.is_lossless_change = set(), False

    def write(self, function, *reader_names, **options):
        samples = parse_indices(self.adata.obs_names) % 6
        self.adata.obs["sample"], self.adata.obs["treated"] = samples, samples > 2
        try:
            function(self.adata, **options)
        except ValueError:
            self.is_lossless_change = True
            return
        for name in reader_names:
            tables = (read(self.adata) for read in (READERS[name], read_rates, read_counts))
            self.records[name].append(Record(*tables))

    def has_current_labels(self):
        tables = ((self.adata.obsm, self.adata.obs_names), (self.adata.varm, self.adata.var_names))
        return all(
            getattr(table, "index", names).equals(names)
            for mapping, names in tables
            for table in mapping.values()
        )

    @initialize(target=snapshots)
    def write_all_results(self):
        self.fit_topics(0)
        self.run_differential_expression(0)
        self.run_differential_abundance()
        self.check_model(0)
        return self.adata.copy()

    @rule(target=snapshots)
    def take_snapshot(self):
        return self.adata.copy()

    @rule(seed=SEEDS)
    def fit_topics(self, seed):
        self.adata.obs["group"] = np.random.default_rng(seed).permutation(self.adata.n_obs) % 2
        self.write(st.tl.fit_groups, "fit", groupby="group", allow_fractional=True)

    @rule(function=hs.sampled_from([st.tl.to_poisson, st.tl.to_multinomial]))
    def convert_fit(self, function):
        self.write(function)

    @rule(seed=SEEDS)
    def run_differential_expression(self, seed):
        self.write(st.tl.differential_expression, "de", n_draws=64, shrink=None, rng=seed)

    @rule()
    def run_differential_abundance(self):
        options = {"condition": "treated", "sample_key": "sample", "min_cells": 1}
        self.write(st.tl.differential_abundance, "da", **options)

    @rule(seed=SEEDS)
    def check_model(self, seed):
        multipliers = np.random.default_rng(seed).poisson(3, self.adata.shape)
        self.adata.layers["other"] = self.adata.X.multiply(multipliers).tocsr().ceil()
        self.write(st.tl.check_model, "check_cells", "check_genes", layer="other")

    @rule(axis=AXES, seed=SEEDS, n_dropped=hs.sampled_from([3, 0]))
    def shuffle_and_subset(self, axis, seed, n_dropped):
        rows = np.random.default_rng(seed).permutation(self.adata.shape[axis])
        self.adata = take_rows(self.adata, axis, rows[: max(12, len(rows) - n_dropped)])
        self.is_lossless_change = n_dropped == 0

    @rule(attribute=hs.sampled_from(["obsm", "varm"]), key=hs.sampled_from(["", "_check"]))
    def reverse_table(self, attribute, key):
        self.is_lossless_change, tables = self.has_current_labels(), getattr(self.adata, attribute)
        if f"topics{key}" in tables:
            tables[f"topics{key}"] = tables[f"topics{key}"].iloc[::-1]

    @rule()
    def rename_cells_and_genes(self):
        self.is_lossless_change = self.has_current_labels()
        self.adata.var.index = self.adata.var.index + "x"
        self.adata.obs_names = self.adata.obs_names + "y"

    @rule()
    def set_raw(self):
        self.adata.raw = self.adata.copy()

    @precondition(lambda self: self.adata.raw is not None)
    @rule()
    def restore_raw(self):
        self.adata = self.adata.raw.to_adata().copy()

    @rule(
        snapshot=snapshots,
        axis=AXES,
        order=hs.sampled_from([1, -1]),
        join=hs.sampled_from(["inner", "outer"]),
        merge=hs.sampled_from(["first", "same", "unique"]),
    )
    def concat_with_snapshot(self, snapshot, axis, order, join, merge):
        current, snapshot = take_rows(self.adata, axis, slice(3, None)), snapshot.copy()
        for part in (current, snapshot):
            part.obs_names = "c" + parse_indices(part.obs_names).astype(str)
            part.var_names = "g" + parse_indices(part.var_names).astype(str)
            del part.raw
        names = ("obs_names", "var_names")[axis]
        is_new = ~getattr(snapshot, names).isin(getattr(current, names))
        # anndata cannot concatenate every pair of tables.
        with suppress(TypeError, ValueError, NotImplementedError):
            parts = [current, take_rows(snapshot, axis, is_new)][::order]
            if is_new.any():
                self.adata = ad.concat(parts, axis=axis, join=join, merge=merge, uns_merge="first")

    @rule()
    def normalize_counts(self):
        sc.pp.normalize_total(self.adata)
        self.is_lossless_change = True

    @rule()
    def save_and_reload(self):
        # An outer join can leave columns that anndata cannot write.
        with suppress(TypeError):
            self.adata = write_and_read(self.adata, self.directory, "h5ad")
        self.is_lossless_change = True

    @invariant()
    def check_readers(self):
        tables, cells = read_valid_tables(self.adata), set(parse_indices(self.adata.obs_names))
        assert not self.is_lossless_change or self.valid_readers <= tables.keys()
        self.valid_readers, self.is_lossless_change = set(tables), False
        self.outcome_counts.update(name if name in tables else "raised" for name in READERS)
        for name, table in tables.items():
            # A derived result is correct only with the fit and all cells that it was computed from.
            assert any(
                is_subtable(table, record.table)
                and is_subtable(tables["fit"], record.rates)
                and (name == "fit" or cells == set(record.rates.index))
                for record in self.records[name]
            ), name

    @invariant()
    def check_loglik_uses_fitted_counts(self):
        try:
            st.get.loglik(self.adata)
        except ValueError:
            return
        rates = read_rates(self.adata)
        counts = read_counts(self.adata)[rates.columns]
        # After subsetting both axes, decreased counts are indistinguishable from a subset.
        assert any(
            is_subtable(rates, record.rates)
            and (
                is_subtable(counts, record.counts)
                or np.not_equal(rates.shape, record.rates.shape).all()
            )
            for record in self.records["fit"]
        )
        self.outcome_counts["loglik"] += 1


def test_readers_return_correct_values_or_raise(tmp_path):
    outcome_counts = Counter()
    run_state_machine_as_test(
        lambda: StoredResultsMachine(tmp_path, outcome_counts),
        settings=settings(
            max_examples=10, stateful_step_count=12, suppress_health_check=[HealthCheck.too_slow]
        ),
    )
    assert min(outcome_counts[name] for name in (*READERS, "loglik", "raised")) >= 5


@pytest.mark.parametrize("axis", [0, 1])
def test_concat_of_two_runs_is_rejected(tmp_path, axis):
    """This sequence is too specific for the few examples above to generate."""
    machine = StoredResultsMachine(tmp_path, Counter())
    snapshot = machine.write_all_results()
    machine.check_model(1)
    machine.concat_with_snapshot(snapshot, axis, 1, "inner", "first")
    assert read_valid_tables(machine.adata).keys() == {"fit", "de", "da"}
    machine.check_readers()
    machine.shuffle_and_subset(0, 0, 3)
    assert read_valid_tables(machine.adata).keys() == {"fit"}
