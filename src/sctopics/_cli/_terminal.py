"""Printing that survives a closed pipe and escapes terminal control characters."""

import os
import re
import sys
from typing import TextIO

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def print_escaped(text: object, stream: TextIO | None = None) -> None:
    """Print and flush, escaping control characters and those that `stream` cannot encode."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    text = _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], str(text))
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except OSError:
        # The pipe is closed, as after `| head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
