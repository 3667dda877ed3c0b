"""A CSV file, as people and spreadsheets save it: a row of option names, then a row for each trial."""

import csv
import io
import re
from collections import Counter
from itertools import chain, repeat
from pathlib import Path
from typing import Literal, NamedTuple

from hvdlaunch.jobs.sweep import MAX_TRIALS, checked_key, is_key, is_unclosed
from hvdlaunch.model.spec import Sweep
from hvdlaunch.util.errors import InputError
from hvdlaunch.util.files import read_text

MAX_COLUMNS = 200
MAX_LINES = 10 * MAX_TRIALS

_SEPARATORS = ",;\t|"
_COMMA_NUMBER = re.compile(r"[+-]?[0-9]+,[0-9]+([eE][+-]?[0-9]+)?")  # 0,5 or 64,64: a decimal or a list
_NO_LIST = re.compile(r"[+-]?((0|[1-9][0-9]*),0[0-9]+|[0-9]+,[0-9]+[eE][+-]?[0-9]+)")  # 0,01 or 2,5E-04
_NUMBER = re.compile(r"[+-]?\.?[0-9][0-9.,]*([eE][+-]?[0-9]+)?")
_LIST = re.compile(r"[0-9.eE+-]+(, ?[0-9.eE+-]+)+")
_POINT_NUMBER = re.compile(r"[+-]?[0-9]*\.[0-9]+([eE][+-]?[0-9]+)?")
_GROUPED_BY_COMMAS = re.compile(r"[+-]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?")
_GROUPED_BY_POINTS = re.compile(r"[+-]?[1-9][0-9]{0,2}(\.[0-9]{3})+")
_GROUPED_OTHERWISE = re.compile(
    r"[+-]?[1-9][0-9]{0,2}(([ \xa0\u202f'][0-9]{3})+([.,][0-9]+)?|(\.[0-9]{3})+,[0-9]+)"
)
_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|#+)")
_SPACE = " \t\n\xa0\u200b\ufeff"

# What they mean between the digits of one column. `text` is a list, or else thousands.
Commas = Literal["decimal", "list", "text", "unknown"]


class Row(NamedTuple):
    line: int
    cells: list[str]
    text: str

    def is_quoted(self, cell: str) -> bool:
        return self.text.count(f'"{cell}"') >= self.cells.count(cell)

    @property
    def width(self) -> int:
        return sum(map(bool, self.cells))


class Notation(NamedTuple):
    """How a whole file writes its numbers."""

    by_commas: bool  # they separate its cells, so a cell that holds one is quoted whatever it means
    decimal_points: bool
    decimal_commas: bool
    any_commas: bool  # between digits, whatever they mean
    quotes_numbers: bool

    def marks_text(self, row: Row, column: int) -> bool:
        return row.is_quoted(row.cells[column]) and not (self.by_commas or self.quotes_numbers)


def read_trials(path: Path) -> tuple[Sweep, list[str]]:
    """The trials, and remarks on what was skipped or respelled."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{path}: a workbook cannot be read", "save its sheet as CSV")
    text = read_text(path)
    if text.count("\n") > MAX_LINES:
        raise InputError(
            f"{path}: more than {MAX_LINES:,} lines", f"a sweep has at most {MAX_TRIALS:,} trials"
        )
    if hint := re.match(r'"?sep=(.)"?[^\n]*', text, re.IGNORECASE):  # Excel's
        separator, text = hint[1], text[hint.end() :]
    else:
        separator = _separator(text)
    rows = _rows(text, separator, path)
    start = _header_index(rows)
    body = [row for row in rows[start + 1 :] if row.cells != rows[start].cells]  # as after `cat a.csv b.csv`
    if not hint:
        _check_titles(rows[:start], rows[start:], separator, path)
    if not body:
        raise InputError(
            f"{path}: there are no trials", "write the options' names in a row, and a trial in each next"
        )
    header = rows[start]
    columns = _columns(header, body, path)
    keys = tuple(checked_key(header.cells[column], f"{path}:{header.line}") for column in columns)
    remarks = [f"{path}:{row.line}: skipped, as a title" for row in rows[:start]]
    notation = _notation(body, separator)
    commas = {n: _commas([row.cells[n] for row in body], notation) for n in columns}
    if decimals := [header.cells[n] for n in columns if commas[n] == "decimal"]:
        remarks.append(f"{path}: in {', '.join(decimals)}, numbers such as 0,5 are read as 0.5")

    def trial(row: Row) -> tuple[str, ...]:
        cells = [
            (row.cells[n], notation.marks_text(row, n), commas[n], f"{path}:{row.line}: {header.cells[n]}")
            for n in columns
        ]
        for cell in cells:
            _check_number(*cell, notation)
        return tuple(_value(*cell, notation) for cell in cells)

    return Sweep(keys, tuple(map(trial, body))), remarks


def _separator(text: str) -> str:
    """The one that makes the widest row of names, among the first lines."""
    # What stands in quotes separates nothing.
    text = re.sub(r'"[^"\n]*"', lambda match: re.sub(f"[{_SEPARATORS}]", "?", match[0]), text[: 1 << 16])
    lines = [line for line in text.split("\n") if not line.lstrip().startswith("#")][:50]

    def names(separator: str) -> tuple[int, bool]:
        rows = (
            [cell for part in line.split(separator) if (cell := part.strip(_SPACE + '"'))] for line in lines
        )
        widths = [len(row) for row in rows if all(map(is_key, row))]
        return max(widths, default=0), any(line.count(separator) for line in lines[:1])

    best = max(_SEPARATORS, key=names)
    if names(best)[0] > 1:
        return best
    return max(_SEPARATORS, key=lambda separator: sum(line.count(separator) for line in lines[:1]))


def _rows(text: str, separator: str, path: Path) -> list[Row]:
    lines = ["\n" if line.startswith("# ") else line for line in io.StringIO(text)]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    # The reader does not tell which cells were in quotes.
    mark = re.escape(separator)
    field = re.compile(rf' *(?:"((?:[^"]|"")*)"(?=\s*(?:{mark}|$)))?[^{mark}]*(?:{mark}|$)')
    rows: list[Row] = []
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line:
                raise csv.Error("a quote is not closed on this line")
            quoted = [text.replace('""', '"') for text in field.findall(lines[line - 1])]
            row = Row(line, list(map(_cell, cells, chain(quoted, repeat("")))), lines[line - 1])
            if any(quoted) or any(cell.strip("-") for cell in row.cells):  # not blank, and not a rule
                rows.append(row)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}:{line}: {error}", "keep each trial on one line") from None
    return rows


def _cell(cell: str, quoted: str) -> str:
    """Spaces in quotes stay, but for those with which a spreadsheet pads a number such as 1,000."""
    cell = cell.strip(_SPACE)
    if quoted != quoted.strip(_SPACE) and not ("," in cell and _NUMBER.fullmatch(cell)):
        return quoted
    return cell.replace("\u2212", "-") if re.fullmatch(r"[\u22120-9.,eE+]+", cell) else cell


def _header_index(rows: list[Row]) -> int:
    """A title is a row of one cell above a wider table."""
    for index, row in enumerate(rows[:10]):
        if row.width > 1:
            return index if all(is_key(cell) for cell in row.cells if cell) or not _is_name(rows[0]) else 0
    return 0


def _is_name(row: Row) -> bool:
    return len(row.cells) == 1 and is_key(row.cells[0])


def _check_titles(titles: list[Row], table: list[Row], separator: str, path: Path) -> None:
    """A title that could be the header is skipped only if the table has a name above a column of numbers."""
    for title in titles:
        if len(title.cells) > 1 or not all(map(is_key, re.split(f"[{_SEPARATORS}]", title.cells[0]))):
            continue
        columns = zip(*(row.cells for row in table[1:] if row.cells != table[0].cells), strict=False)
        if not any(any(cells) and all(map(_NUMBER.fullmatch, filter(None, cells))) for cells in columns):
            raise InputError(
                f"{path}:{title.line}: {title.cells[0][:60]} could be a title, or the header of values "
                f"that hold {separator!r}, such as {table[0].text.strip()[:60]}",
                "put double quotes around each such value; or, if it is a title, start its line with `# `",
            )


def _columns(header: Row, body: list[Row], path: Path) -> list[int]:
    columns = [index for index, cell in enumerate(header.cells) if cell.strip()]
    if len(columns) > MAX_COLUMNS:
        raise InputError(f"{path}:{header.line}: more than {MAX_COLUMNS} columns", "is this the right file?")
    if twice := [name for name, times in Counter(filter(None, header.cells)).items() if times > 1]:
        raise InputError(f"{path}:{header.line}: two columns are named {twice[0]}", "rename or delete one")
    named = set(columns)
    for row in body:
        if cut := [cell for cell in filter(is_unclosed, row.cells[:-1]) if not row.is_quoted(cell)]:
            raise InputError(
                f"{path}:{row.line}: {cut[0][:60]!r} opens a bracket that its cell does not close",
                "put quotes around a value that holds the separator",
            )
        if stray := [cell for index, cell in enumerate(row.cells) if cell.strip() and index not in named]:
            raise InputError(
                f"{path}:{row.line}: {stray[0][:60]!r} is in a column that has no name",
                "name or delete that column; put quotes around a value that holds the separator",
            )
        if len(row.cells) <= columns[-1]:
            raise InputError(
                f"{path}:{row.line}: {len(row.cells)} of {len(columns)} values",
                "give each column a cell, even an empty one, or delete the line",
            )
    return columns


def _notation(body: list[Row], separator: str) -> Notation:
    cells = {cell for row in body for cell in row.cells}
    plain = ((row, cell) for row in body if '"' in row.text for cell in row.cells if cell.isdecimal())
    return Notation(
        separator == ",",
        any(map(_has_decimal_point, cells)),
        separator != "," and any(map(_has_decimal_comma, cells)),
        separator != "," and any(map(_COMMA_NUMBER.fullmatch, cells)),
        any(row.is_quoted(cell) for row, cell in plain),
    )


def _has_decimal_point(cell: str) -> bool:
    return bool(_POINT_NUMBER.fullmatch(cell) and not _GROUPED_BY_POINTS.fullmatch(cell))


def _has_decimal_comma(cell: str) -> bool:
    return bool(_NO_LIST.fullmatch(cell) and not _GROUPED_BY_COMMAS.fullmatch(cell))


def _commas(cells: list[str], notation: Notation) -> Commas:
    """By the column's own cells: a file with decimal commas may have a column of lists too."""
    lists = any(
        _LIST.fullmatch(cell) and not (_COMMA_NUMBER.fullmatch(cell) or _GROUPED_BY_COMMAS.fullmatch(cell))
        for cell in cells
    )
    if notation.decimal_commas and any(map(_has_decimal_comma, cells)):
        return "unknown" if lists else "decimal"
    others_have_points = notation.decimal_points and not any(map(_has_decimal_point, cells))
    return "list" if lists else "text" if others_have_points and not notation.decimal_commas else "unknown"


def _check_number(cell: str, is_text: bool, commas: Commas, place: str, notation: Notation) -> None:
    if _SPREADSHEET_ERROR.fullmatch(cell):
        raise InputError(f"{place} is the spreadsheet's error {cell}", "repair that cell and save again")
    if _GROUPED_BY_COMMAS.fullmatch(cell):  # 128,256 can be a list, and 1,000 cannot
        is_grouped = ",0" in cell or not (commas == "list" or is_text or cell.count(",") > 1)
    else:
        may_group = notation.decimal_commas or (notation.any_commas and not notation.decimal_points)
        by_points = may_group and _GROUPED_BY_POINTS.fullmatch(cell)
        is_grouped = bool(by_points or _GROUPED_OTHERWISE.fullmatch(cell))
    if is_grouped:
        raise InputError(
            f"{place} is {cell}, which could be read in two ways",
            "write a number with no thousands separator and a point for decimals, and a list as 128, 256",
        )


def _value(cell: str, is_text: bool, commas: Commas, place: str, notation: Notation) -> str:
    if notation.by_commas or commas == "list" or not _COMMA_NUMBER.fullmatch(cell):
        return cell
    if commas == "decimal":
        return cell.replace(",", ".")
    if not _has_decimal_comma(cell) and (is_text or commas == "text"):
        return cell
    raise InputError(
        f"{place} is {cell}, which could be a number or a list",
        f"write numbers with a point, as in {cell.replace(',', '.')}, and put only lists in quotes",
    )
