"""The rows of an app table in CSV, as a spreadsheet or a database's export saves it."""

import csv
import io
import re
from collections import Counter
from itertools import islice
from pathlib import Path

from keepwire.tools.importer.options import Unreadable, plain

_CREDENTIALS = {"id", "key", "secret"}
_NULLS = ("", "NULL", r"\N")
_MOST_TITLE_LINES = 30
# 1.23457E+11 or 1001.00: what a spreadsheet makes of digits that it takes for a number.
_REWRITTEN = re.compile(r"\d([.,]\d+)?E\+\d+|\d+[.,]0+|\d{1,3}([,\s]\d{3})+|#(NAME\?|VALUE!|REF!|#+)")


def find_header(text: str) -> tuple[int, str] | None:
    """The line that names an id, a key and a secret, and what separates them."""
    for number, line in enumerate(islice(io.StringIO(text), _MOST_TITLE_LINES)):
        for delimiter in ",;\t|":
            if {_credential(cell.strip().strip("\"'")) for cell in line.split(delimiter)} >= _CREDENTIALS:
                return number, delimiter
    return None


def rows(path: Path, text: str) -> list[dict[str, str]]:
    if not (header := find_header(text)):
        raise Unreadable(f"{path}: expected a row that names the columns id, key and secret")
    skipped, delimiter = header
    lines = islice(io.StringIO(text), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    found = []
    try:
        names = [name.strip() for name in next(reader)]
        if twice := [name for name, count in Counter(map(_credential, names)).items() if name and count > 1]:
            raise ValueError(f"more than one column is called {twice[0]}")
        for cells in ([cell.strip() for cell in row] for row in reader):
            if not any(cells) or cells == names:
                continue
            if any(cells[len(names) :]):
                raise ValueError(
                    f"it has more cells than the header; put quotes around a cell with {delimiter!r}"
                )
            if (
                len(cells) < len(names)
                and not text.endswith("\n")
                and reader.line_num + skipped > text.count("\n")
            ):
                raise ValueError("the file is cut short")
            pairs = zip(names, cells, strict=False)
            found.append(
                {name: _cell(name, cell, delimiter) for name, cell in pairs if name and cell not in _NULLS}
            )
    except (csv.Error, ValueError) as error:
        raise Unreadable(f"{path}: line {skipped + reader.line_num}: {error}") from None
    return found


def _credential(name: str) -> str:
    return plain(name).removeprefix("app")


def _cell(name: str, cell: str, delimiter: str) -> str:
    if as_text := re.fullmatch(r'="([^"]*)"|\'([-+=\d][^\']*)', cell):  # So that 007 stays as it is.
        cell = as_text[1] or as_text[2] or ""
    elif _credential(name) in _CREDENTIALS and _REWRITTEN.fullmatch(cell):
        raise ValueError(f"a spreadsheet has rewritten the {name}; export it again, with that column as text")
    if not plain(name).startswith("max"):
        return cell
    if re.fullmatch(r"[1-9]\d{0,2}([\s']\d{3})+", cell) or (
        delimiter == "," and re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?", cell)
    ):
        return re.sub(r"[\s',]", "", cell)
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell):
        raise ValueError(f"{name} is {cell}, which could mean thousands or a fraction; write only its digits")
    return cell.replace(",", ".") if re.fullmatch(r"-?\d+,\d+", cell) else cell
