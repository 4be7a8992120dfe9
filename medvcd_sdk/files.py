"""Writes files whole or not at all, and closed to users outside the owner's group.

The umask still applies, so `umask 007` lets a group share a folder and `umask 077` shuts it out.
"""

import os
import secrets
from pathlib import Path


def private_opener(path: str | os.PathLike[str], flags: int) -> int:
    """An `opener` for the built-in `open`: a file that it creates is closed to other users."""
    return os.open(path, flags, 0o660)


def make_private_folder(folder: Path) -> None:
    """Create `folder`, closed to other users, unless it exists."""
    folder.mkdir(0o770, parents=True, exist_ok=True)


def replace_file(path: Path, content: bytes) -> None:
    """Put `content` at `path`. If that fails, what was there before is left whole."""
    if path.exists() and not path.is_file():
        path.write_bytes(content)  # A pipe or a device, such as /dev/stdout, cannot be replaced.
        return
    path = path.resolve()  # A link stays a link.
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with open(draft, "xb", opener=private_opener) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode & 0o770)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
