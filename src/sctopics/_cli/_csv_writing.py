"""Writing CSV files whose strings a spreadsheet does not evaluate as formulas."""

import re
from pathlib import Path

import pandas as pd

#: The prefixes that make a spreadsheet evaluate a field as a formula.
_FORMULA_PREFIX = re.compile(r"\s*[=+\-@]|[\t\r]")


def _escape_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _FORMULA_PREFIX.match(value) else value


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write the columns, with an apostrophe before any name that looks like a formula."""
    text_columns = table.loc[:, [dtype.kind not in "biuf" for dtype in table.dtypes]]
    table = table.assign(**text_columns.astype(object).map(_escape_formula))
    # A field is quoted if it has a character of lineterminator, which must thus have CR and LF.
    table.rename(columns=_escape_formula).to_csv(path, index=False, lineterminator="\r\n")
