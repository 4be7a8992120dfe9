"""A review's folder. Each result is kept under a digest of all that decides it, for resuming."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from medvcd_sdk.claims import Verification
from medvcd_sdk.errors import InputError
from medvcd_sdk.evaluation.contents import json_digest
from medvcd_sdk.evaluation.reviewing.pairs import ImageReport
from medvcd_sdk.evaluation.runs.writing import write_json, writing_to
from medvcd_sdk.files import check_format, make_private_folder, replace_file

FORMAT = 1
PAGE, SHEET, IMAGES = "review.html", "claims.csv", "review-images"
_OWN = ".medvcd-review"  # It makes those three ours to replace.
_BY_DIGEST = re.compile(r"[0-9a-f]{24}\.(?:json|jpg)")


class StoredResult(NamedTuple):
    """What is kept of one row."""

    verification: Verification
    pictures: Sequence[str] = ()
    """The names of its images' copies in `IMAGES`."""


class ReviewFolder:
    """Where one table is reviewed."""

    def __init__(self, path: Path) -> None:
        self.path, self._own = path, path / _OWN
        self._manifest = self._own / "manifest.json"

    def check(self, pairs: Sequence[ImageReport]) -> None:
        """Refuse to replace another program's files, or a page that has other images."""
        try:
            taken = [name for name in (PAGE, SHEET, IMAGES) if (self.path / name).exists()]
            if self.path.is_file() or (taken and not self._own.is_dir()):
                what = f"has a {taken[0]} of its own" if taken else "is a file"
                raise InputError(f"{self.path} {what}. Choose another --out.")
            if not self._manifest.exists():
                return
            saved = json.loads(self._manifest.read_bytes())
            check_format(saved["format"], FORMAT, "review")
            gone = set(saved["images"]) - set(map(_name_digest, pairs))
        except InputError:
            raise
        except (OSError, ValueError, LookupError, TypeError):
            raise InputError(f"{self._own} is closed or damaged. Choose another --out.") from None
        if gone:
            raise InputError(
                f"The page in {self.path} has {len(gone):,} images that these rows lack, and a "
                "reader may have marked them. Choose another --out."
            )

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the folder against any other process."""
        with writing_to(self.path):
            make_private_folder(self._own)
            make_private_folder(self.path / IMAGES)
            try:
                held = FileLock(self._own / "lock", mode=0o660).acquire(blocking=False)
            except Timeout:
                raise InputError(
                    f"Another process is still writing {self.path}. Wait for it, or stop it."
                ) from None
            with held:
                yield

    def read(self, key: str) -> StoredResult | None:
        """None if it is absent or damaged, or has lost an image, and so must be made again."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            saved = json.loads((self._own / f"{key}.json").read_bytes())
            if all((self.path / IMAGES / name).exists() for name in saved["pictures"]):
                return StoredResult(Verification.from_json(saved), saved["pictures"])
        return None

    def write(self, key: str, result: StoredResult) -> None:
        """Keep a row's result."""
        saved = result.verification.to_json() | {"pictures": result.pictures}
        replace_file(self._own / f"{key}.json", json.dumps(saved).encode())

    def add_picture(self, jpeg: bytes) -> str:
        """Its name, which follows its content so that no page shows another row's image."""
        name = f"{sha256(jpeg).hexdigest()[:24]}.jpg"
        replace_file(self.path / IMAGES / name, jpeg)
        return name

    def close(
        self, shown: Sequence[ImageReport], keys: Collection[str], pictures: Collection[str]
    ) -> None:
        """Note which images the new page has, and delete the results and copies that it lacks."""
        images = sorted(set(map(_name_digest, shown)))
        write_json(self._manifest, {"format": FORMAT, "images": images})
        for path in (*self._own.iterdir(), *(self.path / IMAGES).iterdir()):
            if _BY_DIGEST.fullmatch(path.name) and not (path.stem in keys or path.name in pictures):
                path.unlink()


def _name_digest(pair: ImageReport) -> str:
    return json_digest(pair.image)[:16]
