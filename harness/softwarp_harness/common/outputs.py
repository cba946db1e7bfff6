"""Writes output files atomically, and never over a file of another format."""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from boltons.fileutils import atomic_save

_HEADER_BYTES = 4096


class FileFormat(NamedTuple):
    """Recognizes a format of output file by its content and not by its name."""

    name: str
    header_pattern: str = r"\s*\{"  # a regular expression for the start of the file
    required_keys: tuple[str, ...] = ()  # if not empty, the file is a JSON object with these keys

    def matches_file(self, path: Path) -> bool:
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
        if not re.match(self.header_pattern, header.decode(json.detect_encoding(header), errors="replace"), re.DOTALL):
            return False
        try:
            return not self.required_keys or json.loads(path.read_bytes()).keys() >= set(self.required_keys)
        except (RecursionError, ValueError):
            return False


def check_output_path(path: Path, file_format: FileFormat) -> Path:
    """Return the resolved `path`. Raise ValueError if it is not writable, or holds data that is not `file_format`."""
    path = path.expanduser().resolve()
    if (path.exists() and not path.is_file()) or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"cannot save to {path}: the path must be a file in an existing, writable directory")
    if path.exists() and not os.access(path, os.W_OK):
        raise ValueError(f"cannot save to {path}: the file is read-only")
    if path.exists() and path.stat().st_size and not file_format.matches_file(path):
        raise ValueError(f"{path} is not {file_format.name}, and the output would replace it: use another path")
    return path


def write_atomically(path: Path, text: str, file_format: FileFormat) -> None:
    """Replace the content of `path` with `text`, if `check_output_path` accepts it. A failure leaves it unchanged."""
    path = check_output_path(path, file_format)
    temporary_path = path.with_name(f".{uuid4().hex}.part")  # unique, since several processes may write `path`
    try:
        with atomic_save(str(path), part_file=temporary_path.name) as file:
            file.write(text.encode())
    finally:
        temporary_path.unlink(missing_ok=True)  # `atomic_save` leaves it if the disk is full
