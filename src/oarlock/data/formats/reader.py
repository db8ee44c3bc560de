"""Reading the files of a dataset, whatever their format, and however their columns differ."""

import contextlib
import io
import logging
import threading
from collections.abc import Generator

import xxhash

from oarlock.data.formats import Chunk, delimited, dialect, headers, jsonl, lines, multislot, pairs
from oarlock.data.formats.guess import guess_format
from oarlock.data.io.excerpts import Share, excerpt
from oarlock.data.io.files import File
from oarlock.data.io.filters import Filters
from oarlock.data.io.streams import Stream, open_stream
from oarlock.data.names import Header, check_width
from oarlock.data.parsing.spelling import Spelling
from oarlock.data.schema import HASHED, Schema, check_format
from oarlock.errors import ConfigError, DataError

_log = logging.getLogger("oarlock")


class FileReader:
    """Turns each file into chunks, and remembers what it has found out about the files."""

    def __init__(
        self,
        files: list[File],
        schema: Schema,
        format: str | None,
        scoring: bool,
        spelling: Spelling,
        filters: Filters | None,
    ) -> None:
        self._files = files
        self._schema = schema
        self._format = check_format(format)
        self._scoring = scoring
        self._spelling = spelling
        self._filters = filters
        if files[0].content is not None:
            if filters or format not in (None, *HASHED):
                raise ConfigError(
                    "a table in memory is read as Parquet is; it takes no other format, and no pipe_command"
                )
            self._format = "parquet"
        # By each file's name. A dialect goes with a digest of the file's start, since the file may be written anew.
        self._dialects: dict[str, tuple[int, lines.Dialect]] = {}
        self._headers: dict[str, Header | None] = {}
        self._blank: set[str] = set()
        self._assumed: Header | None = None  # The order of a CSV file without a header, if it was taken on trust.
        self._somewhere: dict[str, bool] = {}  # For each column that a file lacks, whether another file has it.

    @property
    def format(self) -> str:
        """The format that was given, or else that of the first file with anything in it."""
        for file in self._files:
            if self._format is not None:
                break
            with self._open(file) as stream:
                self._guess(file, stream)
        return self._format or "csv"

    @property
    def partial_columns(self) -> list[str]:
        """The columns that some of the files read so far have, and others lack."""
        return [name for name, found in self._somewhere.items() if found]

    def columns(self) -> list[str] | None:
        """The order in which the first file names its columns, as `Schema` takes it. None if it names none."""
        is_ordered = self.format == "csv" or (self.format == "parquet" and not self._filters)
        header = self._first_header() if is_ordered else None
        return headers.as_columns(header, self._schema) if header else None

    def chunks(
        self,
        line_reader: lines.LineReader,
        file: File,
        stop: threading.Event | None,
        peek: bool,
        share: Share | None = None,
    ) -> Generator[Chunk, None, None]:
        """Read a file, or a `share` of it. Setting `stop` ends a wait for a filter, and a `peek` leaves it running."""
        schema = self._schema
        with self._open(file, stop, peek) as stream:
            format = self._guess(file, stream) or "multislot"  # A blank file has no rows in any format.
            if self._format not in (None, "libsvm") and not (schema.dense or schema.sparse):
                raise ConfigError(
                    f"the schema names no features; list the columns of {file.name} in `dense` and `sparse`"
                )
            if format == "parquet":
                from oarlock.data.formats import parquet

                if self._filters:
                    raise ConfigError("pipe_command must write text, not Parquet")
                yield from parquet.chunks(file, schema, self._scoring, self._spelling, self._complete, share)
                return
            stream.expect_text(format)
            start = xxhash.xxh3_64_intdigest(stream.sample().encode())
            if self._dialects.get(file.name, (None,))[0] != start:
                self._dialects[file.name] = start, self._prepare(file, stream, format)
            if share is not None:
                text = io.BytesIO(excerpt(stream, file.size, share))
                stream = Stream(file, text, text, stream.name, None)
            yield from line_reader.chunks(stream, self._dialects[file.name][1])

    def _open(
        self, file: File, stop: threading.Event | None = None, peek: bool = True
    ) -> contextlib.AbstractContextManager[Stream]:
        return self._filters.open(file, stop, peek) if self._filters else open_stream(file, self._schema.encoding)

    def _guess(self, file: File, stream: Stream) -> str | None:
        if self._format is None and stream.is_parquet:
            self._format = "parquet"
        elif self._format is None and (sample := stream.sample()).strip():
            known = {*self._schema.label_names, *self._schema.feature_names}
            self._format = guess_format("" if self._filters else file.name, sample, known, self._schema.separator)
        return self._format

    def _prepare(self, file: File, stream: Stream, format: str) -> lines.Dialect:
        schema = self._schema
        if format == "csv":
            return self._prepare_csv(file, stream)
        if format == "jsonl":
            header = jsonl.header_of(stream)
            if not header.names:  # No line is an object, which the parser will say of each.
                header = Header(schema.read_names, stream.name)
            return jsonl.prepare(self._complete(file, header), schema, self._scoring, self._spelling)
        if used := [key for key in file.partition if key in schema.read_names]:
            raise DataError(f"{file.name}: {used[0]} is in a folder's name, which only csv, parquet and jsonl can use")
        if format == "multislot":
            return multislot.prepare(stream, schema, self._scoring)
        return pairs.prepare(stream, schema, self._scoring, format)

    def _prepare_csv(self, file: File, stream: Stream) -> lines.Dialect:
        schema = self._schema
        table, possible, layout = self._sniff(file, stream)
        if not table.rows:
            return delimited.refuse(stream.name)
        if layout is None:
            first = self._first_header()
            layout = headers.find_unnamed(stream.name, table, schema, self._scoring, possible, first)
            if not (first or schema.columns):
                self._assumed = layout.header
        elif self._assumed:
            headers.check_same_order(self._assumed, layout.header, schema)
        header = self._complete(file, layout.header)
        return delimited.prepare(table, header, layout.body, schema, self._scoring, self._spelling)

    def _sniff(self, file: File, stream: Stream) -> tuple[dialect.Preview, list[list[str]], headers.Layout | None]:
        """A CSV file's start, the fields that it may have if it does not name them, and its header if it does."""
        schema = self._schema
        possible = headers.unnamed_layouts(schema, self._scoring, Header(list(file.partition), file.name))
        table = dialect.sniff(stream.sample(), schema, schema.read_names, list(map(len, possible)))
        check_width(stream.name, table.width)
        layout = headers.find_named(stream.name, table, schema) if table.rows else None
        self._headers[file.name] = layout.header if layout else None
        if not table.rows:
            self._blank.add(file.name)
        return table, possible, layout

    def _header(self, file: File) -> Header | None:
        """The names that a file gives its columns."""
        if file.name in self._headers:
            return self._headers[file.name]
        if not file.size and not self._filters:
            self._blank.add(file.name)
            self._headers[file.name] = None
        elif self._format == "parquet":
            from oarlock.data.formats import parquet

            with parquet.open_parquet(file) as opened:
                self._headers[file.name] = opened.header
        else:
            with self._open(file) as stream:
                if self._format == "jsonl":
                    self._headers[file.name] = jsonl.header_of(stream)
                else:
                    self._sniff(file, stream)
        return self._headers[file.name]

    def _first_header(self) -> Header | None:
        """The header of the first file that has rows. It stands for CSV files without one, as `split` leaves them."""
        for file in self._files:
            header = self._header(file)
            if file.name not in self._blank:
                return header
        return None

    def _complete(self, file: File, header: Header) -> Header:
        """Add the columns that a file's folders give it, and as empty ones the features that only other files have."""
        schema = self._schema
        keys = Header(list(file.partition), file.name)
        lacking = [name for name in schema.read_names if not header.holds(name)]
        constants = {name: file.partition[keys.names[keys.find(name)]] for name in lacking if name in keys}
        # A file with none of the features is some other file. In JSON Lines any key may come late.
        if self._format == "jsonl":
            fillable = set(schema.read_names)
        elif any(map(header.holds, schema.feature_names)):
            fillable = {*schema.feature_names, *schema.keep_names} - set(schema.target_names)
        else:
            fillable = set(schema.optional_names)
        for name in lacking:
            if name in fillable and name not in constants:
                if not (name in schema.optional_names or self._is_somewhere(name, file)):
                    if name in schema.target_names:
                        continue
                    header.find(name)  # It raises, with the names that the file has.
                constants[name] = ""
        return Header(header.names, header.where, constants) if constants else header

    def _is_somewhere(self, name: str, lacking: File) -> bool:
        """Whether any file has a column. One that was added later is in the last files."""

        def has(file: File) -> bool:
            header = self._header(file)
            return bool(header and header.holds(name)) or name in Header(list(file.partition), file.name)

        def mentions(file: File) -> bool:
            with self._open(file) as stream:
                return jsonl.mentions(stream, name)

        if name not in self._somewhere:
            found = any(map(has, reversed(self._files)))
            if self._format == "jsonl":
                # A file that is being scored often has no label, and need not be searched for one.
                is_needed = not (self._scoring and name in self._schema.target_names)
                found = found or (is_needed and any(map(mentions, self._files)))
            elif found:
                _log.warning("%s has no column %r, as other files do; it is missing in those rows.", lacking.name, name)
            self._somewhere[name] = found
        return self._somewhere[name]
