"""The command's options."""

import argparse
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

_DESCRIPTION = "Fit topics to a count matrix, test its genes, and save a report and the tables."


def _compile_pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a regular expression ({error})"
        ) from None


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sctopics", description=_DESCRIPTION)
    add = parser.add_argument
    add(
        "input",
        nargs="?",
        type=Path,
        help="an .h5ad, Zarr, 10x .h5 or .mtx file, a text table, or a pipeline's output directory "
        "(default: 700 example blood cells)",
    )
    add(
        "-o",
        "--output",
        type=Path,
        metavar="DIRECTORY",
        help="the output directory (default: sctopics_results/INPUT_NAME)",
    )
    add(
        "--key-added",
        default="topics",
        metavar="NAME",
        help="the name under which topics.h5ad holds the fit (default: topics)",
    )
    add("--n-jobs", type=int, metavar="N", help="the number of threads (default: all)")
    add("-q", "--quiet", action="store_true", help="show no progress bars and no notices")
    add("--version", action="version", version=f"sctopics {version('sctopics')}")

    counts = parser.add_argument_group("counts")
    add = counts.add_mutually_exclusive_group().add_argument
    add("--layer", metavar="NAME", help="the layer with the counts (default: detect)")
    add("--use-raw", action="store_true", help="read the counts from .raw")
    add = counts.add_argument
    add("--allow-fractional", action="store_true", help="accept counts that are not integers")
    add = counts.add_mutually_exclusive_group().add_argument
    add(
        "--keep-all",
        action="store_true",
        help="fit barcodes that look like empty droplets, and genes that look zero-filled",
    )
    add(
        "--exclude-genes",
        type=_compile_pattern,
        action="append",
        default=[],
        metavar="PATTERN",
        help="exclude genes whose name or symbol starts with a match of this regular "
        r"expression, in either case, such as 'MT-|RP[LS]\d' (can be repeated)",
    )

    add = parser.add_argument_group("topics").add_argument
    add("-k", "--n-topics", type=int, metavar="K", help="the number of topics (default: auto)")
    add("--estimator", choices=["robust", "mle"], help="mle is fastTopics' fit (default: robust)")
    add(
        "--batch-key",
        action="append",
        metavar="COLUMN",
        help="a column of obs: batches that share the topics (can be repeated)",
    )
    add(
        "--project",
        type=Path,
        metavar="FILE",
        help="project onto a run's programs.h5ad or topics.h5ad, or onto a text table of programs",
    )
    add("--project-key", metavar="NAME", help="with --project: the fit, if FILE has several")
    add(
        "--n-new-topics",
        type=int,
        metavar="K",
        help="with --project: the number of topics to add for what the programs do not explain",
    )
    add("--rng", type=int, default=0, metavar="SEED", help="the random seed (default: 0)")

    add = parser.add_argument_group("a test between conditions").add_argument
    add("--condition", metavar="COLUMN", help="a column of obs: the conditions to compare")
    add("--sample-key", metavar="COLUMN", help="a column of obs: the samples, which are replicates")
    add("--reference", metavar="NAME", help="the condition to compare with (default: the first)")
    add("--trend", action="store_const", const=True, help="test a slope along a numeric condition")
    add(
        "--covariates",
        action="append",
        metavar="COLUMN",
        help="a column of obs to adjust for, such as the donor (can be repeated)",
    )

    add = parser.add_argument_group("names and figures").add_argument
    add("--gene-sets", type=Path, metavar="FILE", help="a GMT file or table, to label the topics")
    add("--gene-symbols", metavar="COLUMN", help="a column of var: genes' names (default: auto)")
    add("--groupby", metavar="COLUMN", help="a column of obs: groups to show (default: auto)")
    return parser


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Return the options, or exit with a message."""
    parser = _create_parser()
    options = parser.parse_args(arguments)
    if options.condition and not options.sample_key:
        parser.error("--condition needs --sample-key: samples are the replicates, not cells")
    if not options.condition and (options.reference or options.trend or options.covariates):
        parser.error("--reference, --trend and --covariates need --condition")
    if options.project and (options.n_topics is not None or options.estimator):
        parser.error("--project takes its topics from the file, so omit -k and --estimator")
    if (options.n_new_topics is not None or options.project_key) and not options.project:
        parser.error("--n-new-topics and --project-key need --project")
    if options.rng < 0:
        parser.error("--rng must be 0 or more")
    if options.batch_key and len(options.batch_key) == 1:
        (options.batch_key,) = options.batch_key
    elif options.batch_key and options.project:
        parser.error("--project takes only one --batch-key")
    return options


def format_as_options(message: object) -> str:
    """Replace the Python parameter names in `message` by the options that set them."""
    option_names = vars(_create_parser().parse_args([]))

    def format_option(match: re.Match[str]) -> str:
        name, value = match.groups()
        # Without a value, a single word such as "layer" is plain English.
        if name not in option_names or not (value or "_" in name):
            return match[0]
        return "--" + name.replace("_", "-") + " " * (value == "=")

    message = str(message).replace("a mask_var that is True for every gene", "--keep-all")
    # Skip quoted text, which is the user's, and function names, which follow a dot.
    return re.sub(r"(?<![\w'\"./-])([a-z_]+)(=True|=|(?![\w'\"./]\S))", format_option, message)
