"""Log messages, and progress bars that appear only on long runs.

The level of the ``sctopics`` logger controls both: above INFO, neither is shown.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from threading import RLock
from typing import Any
from warnings import catch_warnings

#: A progress bar appears only after this time.
DELAY_SECONDS = 2.0

logger = logging.getLogger("sctopics")
_active_bar: ContextVar[Any] = ContextVar("active_bar", default=None)


class _DefaultHandler(logging.Handler):
    """Print to stderr, unless the application has configured logging."""

    def emit(self, record: logging.LogRecord) -> None:
        is_handled = logger.propagate and logging.getLogger().hasHandlers()
        if logger.handlers == [self] and not is_handled:
            print(f"sctopics: {self.format(record)}", file=sys.stderr)


logger.addHandler(_DefaultHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


@cache
def _get_bar_class() -> Any:
    with catch_warnings(action="ignore"):  # A notebook without ipywidgets gets a text bar.
        from tqdm.auto import tqdm
    # By default, tqdm leaves a monitor thread running, and its lock sets multiprocessing's context.
    bar_class: Any = type("ProgressBar", (tqdm,), {"monitor_interval": 0})
    bar_class.set_lock(RLock())
    return bar_class


@contextmanager
def show_progress(
    description: str, *, total: int | None = None, unit: str = "it"
) -> Iterator[None]:
    """Show a bar that `update_progress` advances."""
    # A log file keeps every refresh, so refresh it rarely.
    interval = 0.1 if sys.stderr.isatty() or "ipykernel" in sys.modules else 30
    bar = _get_bar_class()(
        desc=description, total=total, unit=unit, leave=False, delay=DELAY_SECONDS,
        mininterval=interval, miniters=1, disable=not logger.isEnabledFor(logging.INFO),
    )  # fmt: skip
    with bar, _active_bar.set(bar):
        yield


def update_progress(n: int = 1) -> None:
    """Advance the innermost active progress bar by `n` steps, if there is one."""
    if (bar := _active_bar.get()) is not None:
        bar.update(n)
