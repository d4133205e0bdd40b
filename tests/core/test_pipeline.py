"""The pipeline's interfaces: another back end, penalty or offset needs no change to the solvers."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sctopics._core.backends import get_backend
from sctopics._core.backends.cpu import CpuBackend
from sctopics._core.backends.cpu.state import PaddedState
from sctopics._core.backends.protocol import Backend, FactorState
from sctopics._core.fit.options import FitOptions
from sctopics._core.fit.pipeline import fit_model
from sctopics._core.matrix import counts as counts_module
from sctopics._core.matrix.counts import Counts, build_counts
from sctopics._core.model.model import Model
from sctopics._core.model.offsets import Offset
from sctopics._core.model.penalties import PSEUDOCOUNTS, PenaltyParameters
from sctopics._core.solvers.likelihood import compute_likelihoods
from sctopics._core.solvers.loadings import solve_loadings

N_CELLS, N_GENES, RANK = 200, 60, 3
BATCH_CODES = np.arange(N_CELLS) % 2


def simulate_counts(batch_factors=1):
    rng = np.random.default_rng(0)
    proportions = rng.dirichlet(np.full(RANK, 0.2), N_CELLS)
    rates = 500 * proportions @ rng.dirichlet(np.full(N_GENES, 0.5), RANK)
    return build_counts(rng.poisson(rates * np.where(BATCH_CODES[:, None], batch_factors, 1)))


class OpaqueProxy:
    """Exposes only the members of `protocol`, and hides the states that cross it likewise."""

    def __init__(self, target, protocol):
        self._target, self._members = target, protocol.__protocol_attrs__

    def __getattr__(self, name):
        assert name in self._members, f"{name} is not part of the protocol"
        member = getattr(self._target, name)
        if not callable(member):
            # Read-only, since a write would not reach a device.
            return np.broadcast_to(member, member.shape)

        def call_member(*arguments):
            assert not any(isinstance(argument, PaddedState) for argument in arguments)
            return hide_states(member(*(unwrap_proxy(argument) for argument in arguments)))

        return call_member


def unwrap_proxy(value):
    return value._target if isinstance(value, OpaqueProxy) else value


def hide_states(value):
    if isinstance(value, PaddedState):
        return OpaqueProxy(value, FactorState)
    return tuple(map(hide_states, value)) if type(value) is tuple else value


class OpaqueCounts(Counts):
    n_dispatches = 0


@get_backend.register
def get_opaque_backend(counts: OpaqueCounts):
    counts.n_dispatches += 1
    return OpaqueProxy(CpuBackend(), Backend)


@pytest.mark.parametrize("block_cells", [N_CELLS, 64])
@pytest.mark.parametrize("estimator", ["mle", "robust"])
def test_pipeline_uses_backend_only_through_protocol(monkeypatch, estimator, block_cells):
    monkeypatch.setattr(counts_module, "MAX_BLOCK_CELLS", block_cells)
    results, opaque_counts = [], simulate_counts()
    opaque_counts.__class__ = OpaqueCounts
    for counts in (simulate_counts(), opaque_counts):
        model = Model(offset=Offset.from_codes(BATCH_CODES, N_GENES))
        result = fit_model(counts, model, FitOptions(rank=RANK, estimator=estimator, n_init=2))
        loadings = solve_loadings(counts, result.model, result.factorization.factors)
        results.append((loadings, compute_likelihoods(counts, result.factorization).poisson))
    assert opaque_counts.n_dispatches > 0
    for expected, actual in zip(*results, strict=True):
        assert_array_equal(actual, expected)


@dataclass(frozen=True)
class ProportionPrior:
    """Pseudocounts on each cell's topics: a penalty type that the package does not have."""

    proportion_pseudocounts: np.ndarray
    axis = "cells"
    is_active = True

    def take(self, rows):
        return ProportionPrior(self.proportion_pseudocounts[rows])

    def compute_parameters(self, factors, gene_weights, previous):
        scales = factors.sum(axis=0, dtype=np.float32)
        return PenaltyParameters(PSEUDOCOUNTS, scales, np.float32(self.proportion_pseudocounts))


def test_new_penalty_gives_closed_form_posterior_mode(monkeypatch):
    """With disjoint topics, a cell's proportions are its counts plus its pseudocounts."""
    monkeypatch.setattr(counts_module, "MAX_BLOCK_CELLS", 64)
    rng = np.random.default_rng(0)
    counts, pseudocounts = 1 + rng.poisson(20, (N_CELLS, RANK)), rng.uniform(1, 9, (N_CELLS, RANK))
    model = Model(penalties=(*Model().penalties, ProportionPrior(pseudocounts)))
    loadings = solve_loadings(build_counts(counts), model, np.eye(RANK), tol=1e-8)
    expected = (counts + pseudocounts) / (counts + pseudocounts).sum(axis=1, keepdims=True)
    assert_allclose(loadings / loadings.sum(axis=1, keepdims=True), expected, atol=1e-3)


class MaskedOffset(Offset):
    """An offset whose multipliers are 1 in all but the first 10 genes."""

    def estimate(self, *arguments):
        factors = super().estimate(*arguments).factors
        factors[10:] = 1
        return replace(self, factors=factors)


def test_offset_subclass_constrains_estimated_multipliers():
    true_ratios = np.where(np.arange(N_GENES) < 10, 1.5, 1)
    model = Model(offset=MaskedOffset.from_codes(BATCH_CODES, N_GENES))
    offset = fit_model(simulate_counts(true_ratios), model, FitOptions(rank=RANK)).model.offset
    ratios = offset.factors[:, 1] / offset.factors[:, 0]
    assert_allclose(ratios[10:], 1, rtol=1e-6)
    assert np.median(ratios[:10]) == pytest.approx(1.5, rel=0.1)
