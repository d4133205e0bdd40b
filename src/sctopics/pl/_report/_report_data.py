"""Collect the fit, results and obs columns that a report displays."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from anndata import AnnData

from ..._input._gene_names import find_symbol_column
from ..._store import (
    StoredResult,
    find_selection,
    get_gene_labels,
    get_result_key,
    read_fit,
    read_obs_groups,
    resolve_result,
)
from ...get import topic_quality
from .._basis import find_default_basis, is_spatial, read_basis
from .._default_columns import find_default_groupings, find_sample_column, find_time_column
from .._plot_arguments import get_nonempty_mask, read_groups, read_numeric_column
from .._tissue import Section, read_sections

_MAX_DEFAULT_GROUPINGS = 3


class ReportData:
    """A fit, its valid results, and the validated arguments of `report` with their defaults."""

    def __init__(
        self,
        adata: AnnData,
        *,
        key: str,
        groupby: str | list[str] | None,
        sample_key: str | None,
        library_key: str | None,
        basis: str | None,
        along: str | None,
        gene_symbols: str | None,
        de_key: str | None,
        da_key: str | None,
        annotation_key: str | None,
    ) -> None:
        self.adata, self.key, self.fit = adata, key, read_fit(adata, key)
        self.n_cells = int(get_nonempty_mask(self.fit).sum())
        #: The error messages of stored results that are omitted as outdated.
        self.result_errors: list[str] = []
        self.expression = self._read_result("tl.differential_expression", de_key)
        self.abundance = self._read_result("tl.differential_abundance", da_key)
        self.annotation = self._read_result("tl.annotate_topics", annotation_key)
        self.selection = find_selection(adata, self.fit)

        da_params = {} if self.abundance is None else self.abundance.entry["params"]
        # Columns may have been renamed or dropped since the test.
        condition, da_sample_key = (
            da_params[name] if da_params.get(name) in adata.obs.columns else None
            for name in ("condition", "sample_key")
        )
        self.sample_key = sample_key or da_sample_key or find_sample_column(adata)
        self.along = along or (condition if da_params.get("trend") else find_time_column(adata))
        self.gene_symbols = gene_symbols or find_symbol_column(adata)
        if groupby is None:
            groupby = find_default_groupings(adata, self.fit)
            if condition in groupby[1:]:
                groupby.insert(1, groupby.pop(groupby.index(condition)))
            groupby = groupby[:_MAX_DEFAULT_GROUPINGS]
        # Reading the columns validates them before any figure is drawn.
        self.groupings: dict[str, pd.Categorical] = {}
        for column in [groupby] if isinstance(groupby, str) else groupby:
            read_groups(adata, column)
            self.groupings[column] = read_obs_groups(adata, column, allow_missing=True)
        if self.along is not None:
            read_numeric_column(adata, self.along)
        get_gene_labels(adata, self.gene_symbols)

        spatial_basis = next(filter(is_spatial, adata.obsm), None)
        basis = basis or spatial_basis or find_default_basis(adata, key)
        self.basis = basis if library_key is None else basis or "spatial"
        self.library_key = library_key
        #: The tissue sections, if `basis` is spatial.
        self.sections: list[Section] = []
        if self.basis is not None:
            coordinates = read_basis(adata, self.basis, (0, 1), key).coordinates
            if is_spatial(self.basis) or library_key is not None:
                self.sections = read_sections(adata, coordinates, library_key=library_key)
        columns = {"sample_key": self.sample_key, "groupby": next(iter(self.groupings), None)}
        self.quality = topic_quality(
            adata, key=key, de_key=de_key, gene_symbols=self.gene_symbols, **columns
        )

    def _read_result(self, kind: Any, name: str | None) -> StoredResult | None:
        """Return the result, or None if the default one is missing or outdated."""
        try:
            result = resolve_result(self.adata, kind, key=self.key, name=name)
        except ValueError as error:
            if name is not None:
                raise
            if get_result_key(kind, self.key) in self.adata.uns:
                self.result_errors.append(str(error))
            return None
        if result.key != self.key:
            raise ValueError(f"{name!r} is a result of another fit. Pass key={result.key!r} too.")
        return result

    @property
    def step_params(self) -> dict[str, Mapping[str, Any]]:
        """The stored `params` of the fit and of each displayed result, by heading."""
        entries = {
            "Number of topics": self.selection,
            "Differential expression": self.expression and self.expression.entry,
            "Differential abundance": self.abundance and self.abundance.entry,
            "Gene sets": self.annotation and self.annotation.entry,
        }
        result_params = {step: entry["params"] for step, entry in entries.items() if entry}
        return {"Fit": self.fit.params | self.fit.source._asdict(), **result_params}

    @property
    def stored_warnings(self) -> list[str]:
        """The distinct ``params["warnings"]`` of the fit and of the displayed results."""
        steps = self.step_params.values()
        return list(dict.fromkeys(text for params in steps for text in params.get("warnings", ())))

    @property
    def is_n_topics_selected(self) -> bool:
        """Whether `selection` set the fit's number of topics."""
        params, recommended = self.fit.params, self.selection and self.selection["recommended"]
        return bool(params.get("n_topics_chosen") and params["n_topics"] == recommended)

    @property
    def band_description(self) -> str:
        """The replicates of a trend's confidence band, for its caption."""
        if self.sample_key is None:
            return f"a 95% band that treats {self.unit} as independent"
        return f"a 95% band across the values of {self.sample_key}, where there are several"

    @property
    def unit(self) -> str:
        """The plural noun for the observations."""
        return "spots" if self.sections else "cells"
