"""A table's columns as numbers, flags, actions or times. Whatever cannot be read is named with its row."""

import csv
import itertools
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import polars as pl

from qfleet.common.errors import UsageError, unknown
from qfleet.common.task import folded

MAX_ACTIONS = 1000
_TRUTHS = {"true": 1.0, "false": 0.0}
_GROUPED_IN_THOUSANDS = r"^[-+]?[1-9]\d{0,2}[,.]\d{3}$"
_TIME_FORMS = {r"^\d{4}[-/]\d\d?[-/]\d\d?": pl.Datetime, r"^\d\d?:\d\d:\d\d": pl.Time}


def _dialect(path: Path) -> tuple[str, int]:
    """The separator, and the empty rows above the header."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        above, line = next(((k, line) for k, line in enumerate(file) if line.strip(',;"\t\r\n ')), (0, ""))
    try:
        return csv.Sniffer().sniff(line, ",;\t").delimiter, above
    except csv.Error:
        problem = f"should start with a header that has commas, semicolons or tabs, not with {line.strip()!r:.80}"
        raise UsageError(f"{path} {problem if line else 'has no rows'}.") from None


def _misshapen_row(path: Path, separator: str, above: int) -> str | None:
    """Polars does not say which row it could not read."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows, number = itertools.islice(csv.reader(file, delimiter=separator, strict=True), above, None), above
        try:
            width, number = len(next(rows)), above + 1
            for number, row in enumerate(rows, above + 2):
                if len(row) > width:
                    return f"row {number} has {len(row)} cells, but the header in row {above + 1} has {width}."
        except csv.Error:
            return f"row {number + 1} has a quotation mark out of place."
    return None


def _read_csv(path: Path, separator: str, above: int) -> pl.DataFrame:
    """Every cell as text, the header's too."""
    try:
        return pl.read_csv(
            path.read_text(encoding="utf-8-sig").encode(),
            has_header=False,
            separator=separator,
            skip_lines=above,
            infer_schema=False,
        )
    except pl.exceptions.PolarsError:
        if problem := _misshapen_row(path, separator, above):
            raise UsageError(f"Cannot read {path}: {problem}") from None
        raise


def _from_memory(data: Any) -> pl.DataFrame:
    """An array with more than one axis becomes the columns NAME_0, NAME_1 and so on."""
    if isinstance(data, pl.DataFrame | pl.LazyFrame):
        return data.lazy().collect()
    if not (isinstance(data, Mapping) or hasattr(data, "columns")):
        raise UsageError(f"The data should be a file, a data frame or a dict of arrays, not {type(data).__name__}.")
    columns = []
    for name in getattr(data, "columns", data):
        array = np.asarray(data[name])
        if array.dtype.kind in "OSU":  # blanks are None or NaN
            columns.append(
                pl.Series(str(name), [None if v is None or str(v) in ("nan", "<NA>") else str(v) for v in array])
            )
        elif folded(name) in ("obs", "next_obs") or array.size > len(array):
            columns += [
                pl.Series(f"{name}_{k}", column)
                for k, column in enumerate(array.reshape(len(array), math.prod(array.shape[1:])).T)
            ]
        else:
            columns.append(pl.Series(str(name), array.reshape(-1)))
    return pl.DataFrame(columns)


def _stripped(column: pl.Series) -> pl.Series:
    if column.dtype in (pl.String, pl.Categorical, pl.Enum, pl.Null):
        return column.cast(pl.String).str.strip_chars().replace("", None)
    return column.fill_nan(None) if column.dtype.is_float() else column


class Sheet:
    """Names match in any letter case. Wholly empty rows are left out. A CSV's rows are numbered as a spreadsheet
    shows them, and all others from 0."""

    def __init__(self, data: Any) -> None:
        self.name, self._separator, self._header_row, first_row = "The table", "", 0, 0
        try:
            if isinstance(data, str | os.PathLike):
                self.name, path = str(data), Path(data).expanduser()
                if path.suffix.lower() in (".xls", ".xlsx", ".ods"):
                    raise UsageError(f"Cannot read {data}: save it as CSV or Parquet.")
                if path.suffix.lower() in (".parquet", ".pq"):
                    data = pl.read_parquet(path.read_bytes())
                else:
                    self._separator, self._header_row = _dialect(path)
                    frame = _read_csv(path, self._separator, self._header_row)
                    header, frame, first_row = [name or "" for name in frame.row(0)], frame[1:], self._header_row + 2
            if not self._separator:
                frame = _from_memory(data)
                header = frame.columns
        except UnicodeDecodeError:
            raise UsageError(f"Cannot read {self.name}: save it as UTF-8 CSV, or as Parquet.") from None
        except OSError as error:
            raise UsageError(f"Cannot read {self.name}: {error.strerror or error}.") from None
        except pl.exceptions.PolarsError as error:
            raise UsageError(f"{self.name} cannot be read: {str(error).splitlines()[0]}") from None
        columns = [_stripped(column) for column in frame]
        filled = np.any([column.is_not_null().to_numpy() for column in columns], axis=0)
        if not filled.any():
            raise UsageError(f"{self.name} has no rows.")
        self.rows = first_row + np.flatnonzero(filled)
        self.names = [name.strip() for name in header]
        self.unused = list(filter(None, self.names))
        self._columns = [column if filled.all() else column.filter(filled) for column in columns]
        self._decimal_mark: tuple[str, str] | None = None  # and where it was seen

    def has(self, name: str) -> bool:
        return folded(name) in map(folded, self.names)

    def column(self, name: str) -> pl.Series:
        found = [column for own, column in zip(self.names, self._columns, strict=True) if folded(own) == folded(name)]
        if len(found) > 1:
            raise UsageError(f"{self.name} has {len(found)} columns named {name!r}.")
        if not found:
            hint = unknown("column", name, filter(None, self.names)).partition("'.")[2]
            where = f" in its header, row {self._header_row + 1}" if self._separator else ""
            raise UsageError(f"{self.name} has no column {name!r}{where}.{hint}")
        self.unused = [own for own in self.unused if folded(own) != folded(name)]
        return found[0]

    def refuse(self, name: str, bad: Any, problem: str) -> NoReturn:
        """Name the first of the rows that the mask `bad` marks."""
        where = np.flatnonzero(bad)
        value = self.column(name)[int(where[0])]
        cell = "is blank" if value is None else f"holds {value!r:.60}, {problem}"
        more = f" Such rows: {len(where):,}." if len(where) > 1 and value is not None else ""
        raise UsageError(f"{self.name}, row {self.rows[where[0]]}: {name} {cell}.{more}")

    def _parsed(self, name: str) -> np.ndarray:
        """float64, with NaN for a blank and for what is not a number."""
        column = self.column(name)
        if column.dtype != pl.String:
            if not (column.dtype.is_numeric() or column.dtype == pl.Boolean):
                raise UsageError(f"{self.name}: {name} holds {column.dtype}, not numbers.")
            return column.cast(pl.Float64).to_numpy(writable=True)
        numbers = column.cast(pl.Float64, strict=False)
        points = numbers.is_not_null() & column.str.contains(".", literal=True)
        self._note_mark(name, ".", points)
        if self._separator == ";" and points.any() and column.filter(points).str.contains(_GROUPED_IN_THOUSANDS).all():
            self.refuse(name, points, "where the point may mark thousands or decimals. Use plain numbers")
        if numbers.null_count() > column.null_count():
            with_comma = column.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
            commas = with_comma.is_not_null() & numbers.is_null()
            if (
                commas.any()
                and self._separator != ";"
                and column.filter(commas).str.contains(_GROUPED_IN_THOUSANDS).all()
            ):
                self.refuse(name, commas, "where the comma may mark thousands or decimals. Use plain numbers")
            self._note_mark(name, ",", commas)
            truths = column.str.to_lowercase().replace_strict(_TRUTHS, default=None, return_dtype=pl.Float64)
            numbers = with_comma.fill_null(truths)
        return numbers.to_numpy(writable=True)

    def _note_mark(self, name: str, mark: str, seen: pl.Series) -> None:
        if seen.any():
            marked = seen.fill_null(False).to_numpy()
            self._decimal_mark = self._decimal_mark or (mark, f"{name} in row {self.rows[marked.argmax()]}")
            if self._decimal_mark[0] != mark:
                other, place = self._decimal_mark
                self.refuse(name, marked, f"but {place} has {other!r} as its decimal mark")

    def numbers(self, name: str, needed: Any = True) -> np.ndarray:
        """float64. A cell that is not `needed` may be blank, and is then 0."""
        values = self._parsed(name)
        values[self.column(name).is_null().to_numpy() & ~np.asarray(needed)] = 0
        if (bad := ~(np.abs(values) <= np.finfo(np.float32).max)).any():
            self.refuse(
                name, bad, "which is not a number" if np.isnan(values[bad][0]) else "which is beyond 3e38 in size"
            )
        return values

    def flags(self, name: str) -> np.ndarray:
        values = self._parsed(name)
        if (bad := (values != 0) & (values != 1)).any():
            self.refuse(name, bad, "but should be TRUE, FALSE, 1 or 0")
        return values == 1

    def _check_spellings(self, name: str, distinct: pl.Series) -> None:
        spellings: dict[str, str] = {}
        for word in distinct if distinct.dtype == pl.String else ():
            if (first := spellings.setdefault(folded(word), word)) != word:
                self.refuse(name, self.column(name).eq_missing(word), f"but other rows spell it {first!a}")

    def labels(self, name: str) -> np.ndarray:
        """int64: a number for each distinct value, in the order in which they first appear."""
        column = self.column(name)
        if column.null_count():
            self.refuse(name, column.is_null(), "")
        self._check_spellings(name, distinct := column.unique(maintain_order=True))
        return column.replace_strict(distinct, np.arange(len(distinct)), return_dtype=pl.Int64).to_numpy()

    def actions(self, name: str, needed: np.ndarray) -> tuple[np.ndarray, tuple[Any, ...]]:
        """Each `needed` row's action, numbered from 0, and the sorted numbers or words that the numbers stand for."""
        column = self.column(name)
        if (blank := column.is_null().to_numpy() & needed).any():
            self.refuse(name, blank, "")
        words = column.cast(pl.String)
        numeric = words.str.contains(r"^[-+]?[\d.,]*\d([eE][-+]?\d+)?$").fill_null(False).to_numpy()[needed]
        if words.filter(needed).str.to_lowercase().is_in(list(_TRUTHS)).all():
            values: Any = self.numbers(name, needed)[needed] == 1
        elif 2 * numeric.sum() > len(numeric):
            values = self.numbers(name, needed)[needed]
            values = (
                values.astype(np.int64) if (values == values.round()).all() and abs(values).max() < 2**53 else values
            )
        else:
            values = words.filter(needed)
        distinct = pl.Series(values).unique().sort()
        if len(distinct) > MAX_ACTIONS:
            raise UsageError(
                f"{self.name}: {name} has {len(distinct):,} different values; the limit is {MAX_ACTIONS:,}. "
                "Q-learning needs discrete actions."
            )
        self._check_spellings(name, distinct)
        return distinct.search_sorted(pl.Series(values)).to_numpy().astype(np.int64), tuple(distinct)

    def times(self, name: str) -> np.ndarray:
        """Numbers that sort as the column's numbers, dates or times of day do."""
        column = self.column(name)
        for form, kind in _TIME_FORMS.items():
            if column.dtype == pl.String and column.head(1).str.contains(form).all() and column[0] is not None:
                try:
                    read = column.str.strptime(kind, strict=False)  # type: ignore[arg-type]
                except pl.exceptions.ComputeError:  # there are time zones, or no form fits
                    read = column.str.to_datetime("%+", strict=False)
                column = read
        if column.dtype.is_temporal() or column.dtype.is_integer():
            values = column.to_physical()
        else:
            whole = column.cast(pl.Int64, strict=False)  # nanoseconds do not fit a float
            values = (
                whole
                if column.dtype == pl.String and not whole.null_count()
                else pl.Series(self._parsed(name)).fill_nan(None)
            )
        if values.null_count():
            self.refuse(name, values.is_null(), "but should be a number, or a time like 2024-01-31 18:00:00")
        return values.to_numpy()
