"""Running the command, and converting any exception into a message and an exit status."""

import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache

from .._core.progress import logger
from ._analysis import run_analysis
from ._options import format_as_options, parse_options
from ._terminal import print_escaped


@contextmanager
def _configure_process(quiet: bool) -> Iterator[None]:
    """Show each warning once, as a plain line, and let SIGTERM clean up as Ctrl-C does."""
    with warnings.catch_warnings(), ExitStack() as stack:
        # Users of the command cannot act on a library's deprecations.
        for category in (FutureWarning, DeprecationWarning):
            warnings.simplefilter("ignore", category)
        print_once = cache(lambda text: print_escaped(f"Warning: {text}", sys.stderr))
        warnings.showwarning = lambda message, *_: print_once(format_as_options(message))
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        if quiet:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel("WARNING")
        yield


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = parse_options(arguments)
    try:
        with _configure_process(options.quiet):
            run_analysis(options)
    except KeyboardInterrupt:
        print_escaped("Interrupted.", sys.stderr)
        return 130
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        print_escaped(f"Error: {_format_error(error)}", sys.stderr)
        return 1
    return 0


def _format_error(error: Exception) -> str:
    if isinstance(error, ValueError | OSError | RuntimeError | ImportError):
        return format_as_options(error)
    if isinstance(error, MemoryError):
        return f"Out of memory. {error} Request more memory, or fit fewer cells, genes or topics."
    return (
        f"{type(error).__name__}: {error}\nThis may be a bug in sctopics. For a report, run the "
        "command again with PYTHONDEVMODE=1, which prints the traceback."
    )
