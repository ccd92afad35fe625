"""A question as it is stored, and the readers and writer of files that hold them."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from long_context_retrieval.errors import DatasetError, explain, refuse_newer
from long_context_retrieval.rubric.reference import Evidence
from long_context_retrieval.storage import read_text

VERSION = 1
MANIFEST_VERSION = 1
DATASET_FILE = "dataset.jsonl"
MANIFEST_FILE = "manifest.json"

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class _Stored(BaseModel):
    """Other keys are ignored: a dataset may carry columns of its own."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)


class ChatMessage(_Stored):
    role: Literal["system", "user", "assistant"]
    content: str


class Info(_Stored):
    workspace_dir: Path | None = None
    evidence: tuple[Evidence, ...] = ()
    aliases: tuple[Text, ...] = ()
    kind: str | None = None


class Row(_Stored):
    version: int = VERSION
    id: str | None = None
    prompt: Text | Annotated[list[ChatMessage], Field(min_length=1)]
    answer: Text
    info: Info = Info()

    def at(self, workspace_dir: Path) -> "Row":
        info = self.info.model_copy(update={"workspace_dir": workspace_dir})
        return self.model_copy(update={"info": info})


def read_rows(path: Path) -> list[Row]:
    """The rows of a JSON Lines file, of a saved dataset, or of the bundle in a folder.
    A relative `workspace_dir` starts from the folder that holds the file or saved dataset."""
    path = dataset_location(path)
    read_manifest(path.with_name(MANIFEST_FILE))  # Refuses a bundle from a later release.
    records = _saved_records(path) if path.is_dir() else _json_lines(path)
    return parse_rows(records, str(path), relative_to=path.parent)


def dataset_location(path: Path) -> Path:
    path = path.expanduser().absolute()
    if not path.exists():
        raise DatasetError(f"dataset_path {path} does not exist")
    return path / DATASET_FILE if (path / DATASET_FILE).is_file() else path


def numbered(records: Iterable[object]) -> Iterator[tuple[str, object]]:
    return ((f"row {index}", record) for index, record in enumerate(records))


def parse_rows(records: Iterable[tuple[str, object]], origin: str, relative_to: Path) -> list[Row]:
    """Each record comes with its place in `origin`, for an error to name."""
    rows = []
    ids: set[str | None] = set()
    for place, record in records:
        row = _parse_row(record, f"{origin}, {place}")
        if row.id is not None and row.id in ids:
            raise DatasetError(f"{origin}, {place}: the id {row.id!r} is used twice")
        ids.add(row.id)
        folder = row.info.workspace_dir
        rows.append(row.at((relative_to / folder.expanduser()).resolve()) if folder else row)
    if not rows:
        raise DatasetError(f"{origin} holds no questions")
    return rows


def to_json_lines(rows: Iterable[Row]) -> bytes:
    return "".join(f"{row.model_dump_json(exclude_none=True)}\n" for row in rows).encode()


def _parse_row(record: object, where: str) -> Row:
    if not isinstance(record, Mapping):
        raise DatasetError(f"{where}: expected an object with prompt, answer and info")
    refuse_newer(where, record.get("version"), VERSION, DatasetError)
    fields = _without_nulls(record)
    try:
        if isinstance(fields.get("info"), str):  # How Arrow tables often hold a ragged column.
            fields["info"] = _without_nulls(json.loads(fields["info"]))
        return Row.model_validate(fields)
    except json.JSONDecodeError:
        raise DatasetError(f"{where}: info is text, and not JSON") from None
    except ValidationError as error:
        raise DatasetError(f"{where}: {explain(error)}") from None


def _without_nulls(value: Any) -> Any:
    """Arrow gives every row every key, with None where the row had none."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value


def _json_lines(path: Path) -> Iterator[tuple[str, object]]:
    try:
        lines = read_text(path).split("\n")  # Not splitlines(): a string may hold U+2028.
    except (OSError, UnicodeDecodeError) as error:
        raise DatasetError(f"{path} cannot be read as JSON Lines in UTF-8: {error}") from None
    for number, line in enumerate(lines, start=1):
        if line.strip():
            try:
                yield f"line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise DatasetError(
                    f"{path}, line {number}: {error.msg} at column {error.colno}. "
                    "Each line must be one whole JSON object"
                ) from None


def _saved_records(path: Path) -> Iterator[tuple[str, object]]:
    import datasets  # A second of start-up that JSON Lines does not need.

    try:
        dataset = datasets.load_from_disk(str(path))
    except FileNotFoundError:
        raise DatasetError(f"{path} holds neither {DATASET_FILE} nor a saved dataset") from None
    if isinstance(dataset, datasets.DatasetDict):
        raise DatasetError(f"{path} has the splits {list(dataset)}: give the folder of one")
    return numbered(dataset)


def read_manifest(path: Path) -> Mapping[str, object]:
    """Empty unless `path` is a JSON object: a file of this name may belong to something else."""
    try:
        manifest = json.loads(read_text(path))
    except (OSError, ValueError):
        return {}
    if not isinstance(manifest, dict):
        return {}
    refuse_newer(path, manifest.get("version"), MANIFEST_VERSION, DatasetError)
    return manifest
