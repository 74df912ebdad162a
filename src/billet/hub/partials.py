"""Partial files in the Hub's cache. They have the names and locks that its client knows."""

from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

from billet.hub.revision import File, Revision, is_whole, listed_revisions


def partial_path(revision: Revision, file: File) -> Path:
    return revision.blob(file).with_suffix(".incomplete")


def held_bytes(revision: Revision, file: File) -> int:
    try:
        return min(partial_path(revision, file).stat().st_size, file.nbytes)
    except OSError:
        return 0


def blob_lock(revision: Revision, digest: str) -> BaseFileLock:
    """Whoever writes a blob or one of its partial files holds this."""
    return FileLock(revision.folder.parent / ".locks" / revision.folder.name / f"{digest}.lock")


def remove_dead_partials(current: Revision) -> None:
    """Remove those that will never be resumed.

    Their file is whole by now, or has left the repository, or they are the client's own
    `DIGEST.RANDOM.incomplete`. One in use stays, as does one of a file that billet never listed.
    """
    paths = list((current.folder / "blobs").glob("*.incomplete"))
    if not paths:
        return
    known = {file.digest for each in listed_revisions(current.repo) for file in each.files}
    resumable = {
        partial_path(current, file)
        for file in current.files
        if not is_whole(current.blob(file), file)
    }
    for path in paths:
        digest = path.name.partition(".")[0]
        if digest in known and path not in resumable:
            # The lock may be taken, or the cache read-only.
            with suppress(OSError), blob_lock(current, digest).acquire(blocking=False):
                path.unlink()
