"""The steps of a run: validate the options and the input, then fit, test and save."""

import warnings
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .. import datasets, get, tl
from .._arguments import format_names, import_extra, warn_user
from .._core.simd.threads import use_threads
from .._input._gene_names import find_symbol_column
from .._input._gene_sets import match_gene_sets
from .._store import get_gene_labels, list_fit_keys, read_fit, read_obs_column
from ..pl._plot_arguments import read_groups
from ._counts import find_counts, select_genes
from ._h5ad_writing import sanitize_for_h5ad
from ._layouts import list_sample_names
from ._output_directory import OutputDirectory
from ._outputs import RUN_KEY, list_file_names, write_results
from ._reading import locate_matrix, read_input, read_reference
from ._terminal import print_escaped

#: The slot of an AnnData in which each option names a key.
_OPTION_SLOTS = {
    **dict.fromkeys(("batch_key", "condition", "sample_key", "covariates", "groupby"), "obs"),
    "gene_symbols": "var",
    "layer": "layers",
}


def run_analysis(options: Namespace) -> None:
    """Run all steps that `options` request."""
    sample_names = list_sample_names(options.input) if options.input else ["pbmc68k"]
    matrix_path = options.input and locate_matrix(options.input).resolve()
    output_directory = OutputDirectory(
        options.output,
        sample_names=sample_names,
        input_id=str(matrix_path or "pbmc68k"),
        file_names=list_file_names(options),
        input_paths=[path for path in (matrix_path, options.project, options.gene_sets) if path],
    )
    with use_threads(options.n_jobs), ExitStack() as open_files:
        # An invalid option, file, column or directory must raise before the fit.
        adata = _load_input(options, open_files)
        reference = options.project and read_reference(options.project, open_files)
        options.gene_symbols = options.gene_symbols or find_symbol_column(adata)
        labels = get_gene_labels(adata, options.gene_symbols)
        _validate_downstream_options(adata, options)
        gene_mask = select_genes(adata, labels, options.exclude_genes)
        adata, arguments = find_counts(adata, options, gene_mask)
        arguments |= _get_arguments(options, "batch_key", "rng", "n_jobs", "key_added")
        output_directory.check_writable()

        if reference is None:
            tl.fit_topics(adata, **arguments, **_get_arguments(options, "n_topics", "estimator"))
        else:
            arguments |= _select_reference_fit(reference, options)
            tl.project(adata, reference, **arguments, **_get_arguments(options, "n_new_topics"))
        tests = _describe_topics(adata, options)
        with output_directory.replace_files() as directory:
            file_names = write_results(adata, options, tests, sample_names[0], directory)
    path = output_directory.path
    print_escaped(f"\nWrote {format_names(file_names)} to {path}")
    print_escaped(f"Start with {path / 'report.html'}")


def _get_arguments(options: Namespace, *names: str) -> dict[str, Any]:
    """Return the options `names` as keyword arguments, omitting those that are None."""
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _load_input(options: Namespace, open_files: ExitStack) -> AnnData:
    """Read and sanitize the input, and update the options that name a renamed key."""
    if options.input is None:
        return datasets.pbmc68k_counts()
    adata = read_input(options.input, open_files)
    new_keys_by_slot = sanitize_for_h5ad(adata)
    for option, slot in _OPTION_SLOTS.items():
        value, new_keys = getattr(options, option), new_keys_by_slot[slot]
        if isinstance(value, list):
            setattr(options, option, [new_keys.get(key, key) for key in value])
        else:
            setattr(options, option, new_keys.get(value, value))
    return adata


def _validate_downstream_options(adata: AnnData, options: Namespace) -> None:
    """Raise the errors of the steps after the fit. Those steps emit their own warnings later."""
    if options.groupby is not None:
        read_groups(adata, options.groupby)
    if options.sample_key is not None:
        read_obs_column(adata, options.sample_key)
    with warnings.catch_warnings(action="ignore"):
        if options.gene_sets:
            match_gene_sets(adata, options.gene_sets)
            import_extra("decoupler", "annotate")
        if options.condition:
            # The validity of the design does not depend on the proportions.
            proportions = np.random.default_rng(0).dirichlet(np.ones(2), adata.n_obs)
            columns = [options.condition, options.sample_key, *(options.covariates or ())]
            obs = pd.DataFrame({name: read_obs_column(adata, name) for name in columns})
            dummy = AnnData(obs=obs)
            tl.add_fit(dummy, proportions, key_added=options.key_added)
            _test_condition(dummy, options)


def _select_reference_fit(reference: AnnData | pd.DataFrame, options: Namespace) -> dict[str, str]:
    """Return the `key` argument of `tl.project`, if the reference has fits to choose from."""
    keys = list_fit_keys(reference) if isinstance(reference, AnnData) else []
    if options.project_key:
        return {"key": options.project_key}
    if len(keys) <= 1:
        return {"key": keys[0]} if keys else {}
    for key in (reference.uns.get(RUN_KEY, {}).get("key_added"), options.key_added):
        if key in keys:
            print_escaped(f"{options.project} has the fits {format_names(keys)}. Using {key!r}.")
            return {"key": key}
    raise ValueError(
        f"{options.project} has the fits {format_names(keys)}. Pass one as project_key."
    )


def _describe_topics(adata: AnnData, options: Namespace) -> dict[str, bool]:
    """Label, print and test the topics. Return whether each test was completed."""
    if len(read_fit(adata, options.key_added).ids) == 1:
        print_escaped("\nWith one topic, there is nothing to compare. Pass -k for more.")
        return {}

    def try_step(step: Callable[..., None], *arguments: Any, **keywords: Any) -> bool:
        # The fit must be saved even if a step is invalid for its topics.
        try:
            step(adata, *arguments, **keywords)
        except ValueError as error:
            warn_user(f"{error} The results are saved without this step.")
            return False
        return True

    key = options.key_added
    if options.gene_sets:
        try_step(tl.annotate_topics, options.gene_sets, key=key)
    _print_topics(adata, options)
    arguments = _get_arguments(options, "rng", "n_jobs")
    return {
        "expression": try_step(tl.differential_expression, key=key, **arguments),
        "abundance": bool(options.condition) and try_step(_test_condition, options),
    }


def _test_condition(adata: AnnData, options: Namespace) -> None:
    design = _get_arguments(options, "sample_key", "reference", "trend", "covariates")
    tl.differential_abundance(adata, options.condition, key=options.key_added, **design)


def _print_topics(adata: AnnData, options: Namespace) -> None:
    fit = read_fit(adata, options.key_added)
    top_genes = get.top_genes(adata, gene_symbols=options.gene_symbols, key=options.key_added)
    mean_proportions = np.nanmean(fit.proportions, axis=0)
    print_escaped("\nThe genes that set each topic apart:")
    for topic, label, proportion in zip(fit.ids, fit.labels, mean_proportions, strict=True):
        genes = ", ".join(top_genes[label].dropna())
        prefix = "" if label == topic else f"{label}: "
        print_escaped(f"{topic:>5} {proportion:4.0%}  {prefix}{genes}")
