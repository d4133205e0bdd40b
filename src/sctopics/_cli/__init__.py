"""The `sctopics` command: from a file of counts to a directory of results."""

from ._main import main as main
