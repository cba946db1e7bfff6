"""Resolves and exports git commits."""

import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import NamedTuple


class Commit(NamedTuple):
    hash: str
    date: int  # the committer date in milliseconds, as asv stores it

    def __str__(self) -> str:
        return self.hash[:8]


def resolve_commit(directory: Path, revision: str) -> Commit:
    """Return the commit that `revision` names in the repository that contains `directory`."""
    output = _run_git(directory, "log", "-1", "--format=%H %ct", "--end-of-options", f"{revision}^{{commit}}", "--")
    commit_hash, seconds = output.split()
    return Commit(commit_hash.decode(), 1000 * int(seconds))


@contextmanager
def export_commit(directory: Path, commit: Commit) -> Iterator[Path]:
    """Yield a temporary directory with the files that `directory` had at `commit`."""
    with tempfile.TemporaryDirectory() as export_directory:
        with tarfile.open(fileobj=BytesIO(_run_git(directory, "archive", commit.hash))) as archive:
            archive.extractall(export_directory, filter="data")
        yield Path(export_directory)


def _run_git(directory: Path, *arguments: str) -> bytes:
    process = subprocess.run(["git", *arguments], cwd=directory, capture_output=True)
    if process.returncode:
        raise ValueError(f"git {arguments[0]} failed in {directory}: {process.stderr.decode(errors='replace')}")
    return process.stdout
