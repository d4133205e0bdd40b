"""The design matrix of the genes' regressions: the cells' loadings, and their sums by batch."""

from collections.abc import Iterator

import numpy as np

from ..backends.cpu.state import PaddedState
from ..matrix.csr import CsrArrays, hstack_csr
from ..types import Floats, Integers, Mask
from .rates import RateRegression

#: The solver indexes the loadings with 32 bits.
_MAX_LOADINGS = 2**31 - 1
#: A gene's time grows with the cube of the number of topics.
_MAX_TOPICS = 256
_CELLS_PER_CHUNK = 2**14


class BaseDesign:
    """The size factors, and the sums over cells that all designs have.

    Below, s is a cell's size factor, p its proportions, l = s p its loadings, w its weight in
    the estimates of dispersion, and h its leverage. The first axis of a sum is the fold.
    """

    def __init__(
        self, n_folds: int, topics: Integers, size_factors: Floats, batches: Integers
    ) -> None:
        self.n_cells, self.rank, self.topics = len(size_factors), len(topics), topics
        self.batches = batches.astype(np.int32)
        self.is_used: Mask = size_factors > 0
        self.size_factors, self.batch_totals = size_factors, np.bincount(batches, size_factors)
        median = np.median(size_factors[self.is_used])
        #: Squared residuals grow as s^2, so without w a few cells of high depth would dominate.
        self.weights = (median / np.maximum(size_factors, median)) ** 2
        #: Sums of l and of w (1 - h) l, in each batch.
        self.exposure = np.zeros((n_folds, len(self.batch_totals), self.rank))
        self.residual_exposure = np.zeros(self.exposure.shape)
        #: The residual degrees of freedom: in total, and (Satterthwaite's) for each topic.
        self.df, self.topic_df = np.zeros(n_folds), np.zeros((n_folds, self.rank))
        #: The correlation of each topic's proportions in a fold with those of the fit.
        self.agreement = np.ones((n_folds, self.rank))

    def drop_unused_cells(self, rows: CsrArrays) -> CsrArrays:
        """Drop the counts of cells that have no proportions."""
        if self.is_used.all():
            return rows
        is_kept = self.is_used[rows.indices]
        indptr = np.append(0, is_kept.cumsum())[rows.indptr]
        return CsrArrays.from_arrays(indptr, rows.indices[is_kept], rows.data[is_kept])


class LoadingsDesign(BaseDesign):
    """One version of the loadings for each fold of genes.

    The contribution of a gene's zero counts is one of a few sums over all cells, which are
    stored as folds x batches x topics x topics arrays.
    """

    def __init__(
        self, n_folds: int, topics: Integers, size_factors: Floats, batches: Integers
    ) -> None:
        super().__init__(n_folds, topics, size_factors, batches)
        if self.rank > _MAX_TOPICS:
            raise ValueError(
                f"Differential expression takes at most {_MAX_TOPICS} topics, got {self.rank:,}. "
                "Only a fit from tl.fit_groups can have more, with inference='calibrated'."
            )
        padded_rank = _allocate_loadings(1, self.rank).stepped.size
        limit = (_MAX_LOADINGS // padded_rank - self.rank) // n_folds
        if self.n_cells > limit:
            raise ValueError(
                f"With {self.rank} topics, differential expression takes at most {limit:,} cells, "
                f"got {self.n_cells:,}. Run it on a random subset of the cells."
            )
        #: The cells of each fold in turn, then one pseudocell per topic, with a loading of 1.
        self.loadings = _allocate_loadings(n_folds * self.n_cells + self.rank, self.rank)
        self.loadings.values[-self.rank :] = np.eye(self.rank)
        #: Sums of p_k l_j, of p_k l_k l_j, of w l_k l_j and of w (1 - h) l_k l_j.
        sums = np.zeros((4, *self.exposure.shape, self.rank))
        self.information, self.depth, self.gram, self.residual_gram = sums

    def _iterate_chunks(self) -> Iterator[tuple[int, Integers]]:
        """Yield the cells that are used, batch by batch and a bounded number at a time."""
        indices = np.flatnonzero(self.is_used)
        indices = indices[np.argsort(self.batches[indices], kind="stable")]
        ends = np.bincount(self.batches[indices]).cumsum()
        for batch, cells in enumerate(np.split(indices, ends)):
            for start in range(0, len(cells), _CELLS_PER_CHUNK):
                yield batch, cells[start : start + _CELLS_PER_CHUNK]

    def set_fold(self, fold: int, proportions: Floats, fitted: Floats) -> None:
        """Set a fold's loadings from its `proportions`, and their correlation with `fitted`."""
        moments = np.zeros((3, self.rank))
        for batch, cells in self._iterate_chunks():
            fold_p, fit_p = (p[cells][:, self.topics].astype(float) for p in (proportions, fitted))
            s = self.size_factors[cells]
            loadings = fold_p * s[:, None]
            self.loadings.values[fold * self.n_cells + cells] = loadings
            moments += [s @ fit_p, s @ fit_p**2, s @ (fit_p * fold_p)]
            self.exposure[fold, batch] += loadings.sum(axis=0)
            self.information[fold, batch] += fold_p.T @ loadings
            self.depth[fold, batch] += (fold_p * loadings).T @ loadings
        self._add_residual_sums(fold)
        if proportions is not fitted:
            total = self.batch_totals.sum()
            fit_mean, fit_square, product = moments / total
            mean = self.exposure[fold].sum(axis=0) / total
            square = self.information[fold].sum(axis=0).diagonal() / total
            variances = np.maximum((square - mean**2) * (fit_square - fit_mean**2), 1e-30)
            self.agreement[fold] = np.clip((product - mean * fit_mean) / np.sqrt(variances), -1, 1)

    def _add_residual_sums(self, fold: int) -> None:
        """Add the sums that depend on h, using the leverages of a constant gene for all genes."""
        inverse = np.linalg.pinv(self.information[fold].sum(axis=0), 1e-10, hermitian=True)
        fourth_moments = np.full(self.rank, 1e-300)
        for batch, cells in self._iterate_chunks():
            loadings = self.loadings.values[fold * self.n_cells + cells].astype(float)
            s, weights = self.size_factors[cells], self.weights[cells]
            leverages = ((loadings @ inverse) * loadings).sum(axis=1) / s
            leverages += s / self.batch_totals[batch] - s / self.batch_totals.sum()
            cell_df = np.maximum(1 - leverages, 0)
            self.df[fold] += cell_df.sum()
            self.residual_exposure[fold, batch] += (weights * cell_df) @ loadings
            self.gram[fold, batch] += (loadings.T * weights) @ loadings
            self.residual_gram[fold, batch] += (loadings.T * (weights * cell_df)) @ loadings
            fourth_moments += (weights**2 * cell_df) @ np.square(loadings**2)
        self.topic_df[fold] = self.residual_gram[fold].sum(axis=0).diagonal() ** 2 / fourth_moments

    def build_regression(
        self, rows: CsrArrays, folds: Integers, factors: Floats, pseudocount: float
    ) -> RateRegression:
        """Return the regressions of the genes in `rows`, with genes x batches `factors`."""
        n_genes, rank = len(folds), self.rank
        if folds.any():
            starts = np.repeat((folds * self.n_cells).astype(np.int32), np.diff(rows.indptr))
            rows = CsrArrays.from_arrays(
                rows.indptr, np.add(starts, rows.indices, out=starts), rows.data
            )
        indptr, indices = np.arange(n_genes + 1) * rank, np.tile(np.arange(rank), n_genes)
        pseudocounts = CsrArrays.from_arrays(indptr, indices, np.full(n_genes * rank, pseudocount))
        rows = hstack_csr([rows, pseudocounts], [0, len(self.loadings.values) - rank])
        return RateRegression(rows, self.loadings, self.compute_exposures(folds, factors))

    def compute_exposures(self, folds: Integers, factors: Floats) -> Floats:
        """Return genes x topics: the sums of the loadings, with the pseudocells."""
        return sum_per_gene(self.exposure, folds, factors) + 1


def _allocate_loadings(n_rows: int, rank: int) -> PaddedState:
    return PaddedState.from_values(np.broadcast_to(np.float32(0), (n_rows, rank)))


def sum_per_gene(sums: Floats, folds: Integers, weights: Floats) -> Floats:
    """Return ``weights[g] @ sums[folds[g]]`` for each gene g, contracting the batch axis."""
    out = np.empty((len(folds), sums[0, 0].size))
    for fold in np.unique(folds):
        genes = folds == fold
        out[genes] = weights[genes] @ sums[fold].reshape(weights.shape[1], -1)
    return out.reshape(len(folds), *sums.shape[2:])


def multiply_by_rates(sums: Floats, folds: Integers, weights: Floats, rates: Floats) -> Floats:
    """Multiply the matrices of `sum_per_gene` by each gene's rates, without forming them."""
    out = np.zeros(rates.shape)
    for fold in np.unique(folds):
        genes = np.flatnonzero(folds == fold)
        fold_rates = rates[genes]
        out[genes] = sum(
            weight[:, None] * (fold_rates @ matrix.T)
            for matrix, weight in zip(sums[fold], weights[genes].T, strict=True)
        )
    return out
