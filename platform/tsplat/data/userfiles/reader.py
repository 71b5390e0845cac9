"""Converts an input's records to items. If any row is invalid, one error lists all invalid rows."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tsplat.data.items import InvalidItemError, Item
from tsplat.data.splits import SPLIT_ALIASES
from tsplat.data.userfiles.answers import ANSWER_ENCODINGS, AnswerAs, infer_answer_encoding
from tsplat.data.userfiles.cells import is_empty
from tsplat.data.userfiles.column_spec import Column, ColumnsArgument, ColumnSpec, normalize_column_name
from tsplat.data.userfiles.columns import LABELS_COLUMN, ColumnLayout, Columns, find_layout
from tsplat.data.userfiles.content import STANDARD_INPUT, FileContent
from tsplat.data.userfiles.errors import ErrorCollector, InvalidColumnsError, MissingLabelsError, format_excerpt
from tsplat.data.userfiles.headers import ItemHeaderMatcher
from tsplat.data.userfiles.item_builder import build_item, remove_choice_letters
from tsplat.data.userfiles.labelled_answers import check_inferred_columns
from tsplat.data.userfiles.records import Record, RecordSource
from tsplat.data.userfiles.results import ColumnMapping, FailedRow, InputRow
from tsplat.data.userfiles.rows import ParsedRow, flatten_question, get_role_text, parse_row
from tsplat.data.userfiles.sources import open_source
from tsplat.errors import ConfigurationError, TsplatError, require_known


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How an input's rows become items."""

    columns: ColumnsArgument | None = None
    """The columns of any roles. The other roles are inferred."""
    question_template: str | None = None
    """Builds the question from the row's `{column}` values."""
    labels: str | os.PathLike[str] | None = None
    """A file with one answer on each line, in the order of the rows."""
    answer_as: AnswerAs | None = None
    """The encoding of the `answer` column. None infers it."""
    group_by: str | None = None
    """The column that gives each item's `group_id`."""
    completion: bool = False
    """Whether the choices continue the question's text."""
    encoding: str | None = None
    """The encoding of a text file. None means UTF-8, UTF-16 with a byte-order mark, or Windows-1252."""
    sheet: str | None = None
    """The worksheet of a workbook that has several tables."""
    skip_bad_rows: bool = False
    """Whether invalid rows are left out, with a note in `ItemReader.mapping`."""
    labelled: bool = True
    """If False, answers and unknown splits are ignored, and every label is 0."""
    reads_split: bool = True
    """If False, a `split` column is ignored."""
    reads_references: bool = False
    """Whether the rows are questions with reference answers, which become their candidates."""


def read_items(source: object, **options: Any) -> list[InputRow]:
    """Read and validate every row of a file or of an in-memory table.

    Args:
        source: A path, "-" for standard input, an iterable of dictionaries, a pandas or Polars DataFrame, an Arrow
            table or a Hugging Face Dataset.
        options: The fields of `ReadOptions`.

    Returns:
        The non-empty rows, in order.

    Raises:
        TsplatError: `source` has an unsupported type, cannot be read, is empty, or has invalid rows.
    """
    reader = ItemReader(ReadOptions(**options))
    return reader.read_rows([reader.open_source(source)])


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic collector, which would repeatedly traverse millions of live items that have no cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class ItemReader:
    """Reads inputs with one set of options, and accumulates their `mapping`."""

    def __init__(self, options: ReadOptions) -> None:
        """Validate `options` and read their file of labels. Raises `TsplatError` if either is invalid."""
        if options.answer_as is not None:
            require_known("--answer-as", options.answer_as, ANSWER_ENCODINGS)
        self._options = options
        spec = ColumnSpec.parse(options.columns, options.question_template, options.group_by)
        if "references" in spec.roles and not options.reads_references:
            raise ConfigurationError("--columns: references= is a role of `generate`.")
        self._spec = replace(spec, reads_references=options.reads_references)
        self._matcher = ItemHeaderMatcher(self._spec, options.labelled and options.labels is None)
        self._source_ids: dict[int, str | None] = {}
        """The own ids of the invalid rows, by line number."""
        self.mapping = ColumnMapping()
        self.first_item: Item | None = None
        self.unit = "row"
        """What the line numbers of the latest input count."""
        self.labels_file = None if options.labels is None else FileContent.read(Path(options.labels))
        if self.labels_file:
            # Without choices, `answer` is the text that the labels judge.
            names_answer_twice = {"answer", "choices"} <= set(spec.roles)
            if names_answer_twice or {"label", "first_error", "correct", "targets"}.intersection(spec.roles):
                raise ConfigurationError("--labels and --columns both give the correct answers. Pass one of them.")
            self._spec = replace(self._spec, names_by_role=(*self._spec.names_by_role, ("label", (LABELS_COLUMN,))))

    def open_source(self, source: object) -> RecordSource:
        """Return the `RecordSource` for any input that `read_items` accepts."""
        if isinstance(source, str | os.PathLike) and str(source) == str(self._options.labels) == STANDARD_INPUT:
            raise ConfigurationError("--file and --labels cannot both be standard input.")
        return open_source(source, self._options.encoding, self._options.sheet)

    def read_rows(self, sources: Sequence[RecordSource]) -> list[InputRow]:
        """Return the rows of inputs that share one answer encoding. The errors are those of `read_items`."""
        inputs = [
            (source, ErrorCollector(source.name, source.unit, row_errors={} if self._options.skip_bad_rows else None))
            for source in sources
        ]
        rows = self._read_sources(inputs)
        for _, errors in inputs:
            if errors.row_errors:
                line_number, message = min(errors.row_errors.items())
                summary = f"{errors.source_name} has {len(errors.row_errors):,} bad rows"
                example = f"such as {errors.unit} {line_number}: {message}"
                if not rows:
                    raise TsplatError(f"{summary} and no valid one, {example}")
                self.mapping.add_note(f"{summary}, which are left out, {example}")
        if not rows:
            raise TsplatError(f"{sources[0].name} has no items.")
        group_names = dict(self._spec.names_by_role).get("group")
        if group_names and not any(row.item.group_id for row in rows):
            meta_columns = sorted({name for row in rows for name in row.item.meta})
            raise TsplatError(
                f"{sources[0].name} has no values in a column {group_names[0]!r}, which --group-by names. "
                f"Its other columns are {format_excerpt(meta_columns, 300)}."
            )
        self.first_item = self.first_item or rows[0].item
        return rows

    def read_rows_and_failures(self, source: RecordSource) -> list[InputRow | FailedRow]:
        """Return valid and invalid rows in order. Raises `TsplatError` only for an unreadable or empty input."""
        row_errors: dict[int, str] = {}
        rows: list[InputRow | FailedRow] = [
            *self._read_sources([(source, ErrorCollector(source.name, source.unit, row_errors=row_errors))])
        ]
        rows += (FailedRow(self._source_ids.get(line), line, message) for line, message in row_errors.items())
        if not rows:
            raise TsplatError(f"{source.name} has no items.")
        return sorted(rows, key=lambda row: row.line)

    @pause_garbage_collection()
    def _read_sources(self, inputs: Sequence[tuple[RecordSource, ErrorCollector]]) -> list[InputRow]:
        rows_by_input = [list(self._parse_rows(source, errors)) for source, errors in inputs]
        parsed_rows = [row for rows in rows_by_input for row in rows]
        remove_choice_letters(parsed_rows, self.mapping)
        first_errors = inputs[0][1]
        self.unit = first_errors.unit
        check_inferred_columns(parsed_rows, self._spec.roles, first_errors.source_name)
        encoding = self._resolve_encoding(parsed_rows, first_errors) if self._options.labelled else None
        reads_split = self._options.reads_split
        requires_split = self._options.labelled and reads_split and any(row.split for row in parsed_rows)
        is_inferred = self._options.answer_as is None
        input_rows = []
        for (_, errors), rows in zip(inputs, rows_by_input, strict=True):
            for row in rows:
                line_number = row.answer_row.line_number
                split = SPLIT_ALIASES.get(row.split) if reads_split else None
                try:
                    item, choices = build_item(row, encoding, is_inferred=is_inferred, labelled=self._options.labelled)
                    if requires_split and not split:
                        raise InvalidItemError(
                            f"expected `split` to be train, val or test, got {format_excerpt(row.split)}"
                        )
                    input_rows.append(InputRow(item, split, line_number, choices))
                except InvalidItemError as error:
                    errors.add(line_number, str(error))
                    self._source_ids[line_number] = row.source_id
            errors.raise_if_errors()
        return input_rows

    def _resolve_encoding(self, rows: Sequence[ParsedRow], errors: ErrorCollector) -> AnswerAs | None:
        answer_rows = [row.answer_row for row in rows if row.layout.answer and row.layout.choices]
        if answer_rows and all(row.answer in ("", "-1") and row.answer not in row.choices for row in answer_rows):
            errors.raise_if_errors()
            raise MissingLabelsError(f"{errors.source_name} has no labels: every `answer` is empty or -1.")
        encoding = self._options.answer_as or infer_answer_encoding(answer_rows, errors)
        if encoding and answer_rows:
            self.mapping.add_note(f"The answer is read as {ANSWER_ENCODINGS[encoding]}.")
        return encoding

    def _read_records(self, source: RecordSource, errors: ErrorCollector) -> Iterator[Record]:
        """Yield the non-empty records, each with its line of the file of labels if there is one."""
        labels = list(filter(None, map(str.strip, self.labels_file.read_lines()))) if self.labels_file else []
        row_count = 0
        for line_number, header, cells in source.read_records(errors, self._matcher):
            for name, cell in zip(header, cells, strict=False):
                if name and not is_empty(cell):
                    break
            else:
                continue
            if row_count < len(labels):
                header, cells = (*header, LABELS_COLUMN), (*cells[: len(header)], labels[row_count])
            if not self.labels_file or row_count < len(labels):
                yield line_number, header, cells
            row_count += 1
        if self.labels_file and row_count != len(labels):
            errors.raise_if_errors()
            raise TsplatError(
                f"--labels: expected {row_count:,} lines in {self.labels_file.name}, one for each row of "
                f"{source.name}, got {len(labels):,}."
            )

    def _parse_rows(self, source: RecordSource, errors: ErrorCollector) -> Iterator[ParsedRow]:
        completion, labelled = self._options.completion, self._options.labelled
        layouts: dict[tuple[str, ...], ColumnLayout] = {}
        for line_number, raw_header, raw_cells in self._read_records(source, errors):
            header, cells = flatten_question(raw_header, raw_cells)
            try:
                if header not in layouts:
                    layouts[header] = find_layout(header, self._spec, labelled)
                yield parse_row(line_number, cells, layouts[header], completion, labelled)
            except InvalidItemError as error:
                if isinstance(error, InvalidColumnsError) and source.has_shared_header:
                    raise TsplatError(f"In {source.name}, {error}.") from None
                errors.add(line_number, str(error))
                with suppress(InvalidItemError):
                    id_columns = layouts[header].id if header in layouts else _find_id_columns(header)
                    self._source_ids[line_number] = get_role_text(id_columns, cells) or None
        self.mapping.add_layouts(layouts.values())
        if any(layout.correct or layout.targets for layout in layouts.values()):
            self.mapping.add_note(
                "The choices are stored in a seeded shuffle, so that position does not leak the label."
            )


def _find_id_columns(header: Sequence[str]) -> Columns:
    """Return the `id` column of a header that has no valid layout, if there is one."""
    return tuple(Column(name, index) for index, name in enumerate(header) if normalize_column_name(name) == "id")
