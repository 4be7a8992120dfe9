"""The encoded references, and the search among those that are not the query's own."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import torch
from PIL.Image import Image
from torch import Tensor

from medvcd_sdk.asking.messages import images_in
from medvcd_sdk.engine.dual import unit_length
from medvcd_sdk.errors import InputError, NumericalError, OptionError
from medvcd_sdk.evaluation.patients import Ids, ids_from, ids_in_image
from medvcd_sdk.evaluation.retrieval.identity import SAME_IMAGE, thumbnail
from medvcd_sdk.evaluation.retrieval.table import ReferenceCase, read_cases
from medvcd_sdk.images import is_blank, read_image
from medvcd_sdk.images.windows import WindowSpec
from medvcd_sdk.vlm.encoders import Encoder, load_encoder

_IMAGES_AT_ONCE = 16


@dataclass(frozen=True)
class Neighbour:
    """A reference case that a search found."""

    where: str
    """Its place in the reference table."""
    similarity: float
    """The cosine of the closest pair of its images and the query's."""
    report: str = field(repr=False)


@dataclass(frozen=True, repr=False)
class QueryImages:
    """A query's images as the model will see them, and whose they are."""

    images: Sequence[Image]
    ids: Ids


def check_k(k: object) -> None:
    """Refuse a number of references that is not a whole number above 0."""
    if type(k) is not int or k < 1:
        raise OptionError(f"The number of references, {k!r}, is not a whole number above 0.")


class References:
    """Reference cases, each image encoded once. One instance may serve many threads."""

    def __init__(
        self,
        cases: Sequence[ReferenceCase],
        encoder: Encoder,
        window: WindowSpec | None = None,
        on_progress: Callable[[int, int], None] | None = None,
    ) -> None:
        self.cases, self.encoder, self.window = list(cases), encoder, window
        self._owners = torch.tensor([i for i, case in enumerate(cases) for _ in case.sources])
        features: list[Tensor] = []
        thumbnails: list[Tensor] = []
        images = self._read_images()
        while batch := list(islice(images, _IMAGES_AT_ONCE)):
            features.append(self._encode(batch))
            thumbnails += map(thumbnail, batch)
            if on_progress:
                on_progress(len(thumbnails), len(self._owners))
        self._features, self._thumbnails = torch.cat(features), torch.stack(thumbnails)
        self._cases_of: dict[tuple[str, str], list[int]] = defaultdict(list)
        for index, case in enumerate(self.cases):
            for each in case.ids:
                self._cases_of[each].append(index)
        # The widest kind of id in use, which every case and every query must then have.
        self._role = min((role for role, _ in self._cases_of), default=None)
        for case in self.cases:
            if not self._identified(case.ids):
                raise InputError(
                    f"{case.where} has no {self._role}, as other references have, so it could be "
                    "the query's own. Fill it in, or drop the row."
                )

    @classmethod
    def read(
        cls,
        data: str | Path,
        encoder: str | os.PathLike[str] | Encoder,
        *,
        images: str | Path | None = None,
        columns: Mapping[str, str] | None = None,
        where: Mapping[str, str] | None = None,
        window: WindowSpec | None = None,
        parts: dict[str, str] | None = None,
        on_progress: Callable[[int, int], None] | None = None,
    ) -> Self:
        """Encode the images of a table with an image and a report in each row.

        `encoder` is a folder, a Hub id or a function, and `parts` is as for `load`. `window` is
        for references and queries alike. `on_progress` gets the images done, and their number.
        """
        cases = read_cases(data, images, columns, where)
        chosen = encoder if callable(encoder) else load_encoder(encoder, parts)
        return cls(cases, chosen, window, on_progress)

    def _read_images(self) -> Iterator[Image]:
        """Each reference image in turn, adding the ids in its DICOM tags to its case's."""
        for index, case in enumerate(self.cases):
            ids = case.ids
            for source in case.sources:
                try:
                    image = read_image(source, window=self.window)
                    ids |= ids_in_image(source)
                    if is_blank(image):
                        raise InputError("The image is blank. Drop the row, or check the window.")
                except InputError as error:
                    raise type(error)(f"{case.where}: {error}") from None
                yield image
            self.cases[index] = replace(case, ids=ids)

    @torch.no_grad()
    def _encode(self, images: Sequence[Image]) -> Tensor:
        features = torch.as_tensor(self.encoder(images))
        if features.ndim != 2 or len(features) != len(images):
            raise OptionError(
                f"The encoder gave {tuple(features.shape)} for {len(images)} images, "
                "where (images, width) is needed."
            )
        if not features.isfinite().all():
            raise NumericalError("The encoder gave NaN or overflowed. Run it in float32.")
        return unit_length(features).cpu()

    def _identified(self, ids: Ids) -> bool:
        return self._role is None or any(role == self._role for role, _ in ids)

    def show(self, image: Any, ids: Ids = frozenset(), frame: int | None = None) -> QueryImages:
        """Read a query's image or images, and add their DICOM tags to `ids`."""
        # A pipe can be read only once.
        sources = [
            each.read() if hasattr(each, "seekable") and not each.seekable() else each
            for each in images_in(image)
        ]
        if not sources:
            raise InputError("Retrieval needs an image to search with.")
        images = [read_image(each, frame=frame, window=self.window) for each in sources]
        return QueryImages(images, ids.union(*map(ids_in_image, sources)))

    def nearest(
        self, image: Any, k: int = 3, *, patient: object = None, study: object = None
    ) -> list[Neighbour]:
        """The `k` cases most like an image or a list of images, from other patients."""
        shown = self.show(image, ids_from([("patient", patient), ("study", study)]))
        return self.search(shown.images, k, self.own_cases(shown, k))

    def own_cases(self, shown: QueryImages, k: int) -> set[int]:
        """The cases that hold the query's image or that ids join to it. `k` others must remain."""
        check_k(k)
        thumbnails = torch.stack([thumbnail(image) for image in shown.images])
        # By magnitude, since a radiograph may be stored inverted.
        same = (self._thumbnails @ thumbnails.T).abs().amax(1) >= SAME_IMAGE
        own = set(self._owners[same].tolist())
        ids = new = shown.ids.union(*(self.cases[index].ids for index in own))
        while new:
            joined = {index for each in new for index in self._cases_of.get(each, ())}
            new = frozenset().union(*(self.cases[index].ids for index in joined)) - ids
            own, ids = own | joined, ids | new
        if not self._identified(ids):
            raise InputError(
                f"The references each have a {self._role}, and the query has none, so its own "
                f"cannot be left out. Pass {self._role}=, or give its data file that column."
            )
        if (others := len(self.cases) - len(own)) < k:
            raise InputError(
                f"Only {others} references are of other patients and studies, and {k} are asked "
                "for. Add more, or check that anonymising has not given them all one id."
            )
        return own

    def search(self, images: Sequence[Image], k: int, own: set[int]) -> list[Neighbour]:
        """The `k` cases nearest to `images`, leaving out those from `own_cases`."""
        cosines = (self._features @ self._encode(images).T).amax(1)
        best = cosines.new_full((len(self.cases),), -torch.inf)
        best.scatter_reduce_(0, self._owners, cosines, "amax")
        best[list(own)] = -torch.inf
        return [
            Neighbour(self.cases[index].where, float(best[index]), self.cases[index].report)
            for index in best.argsort(descending=True, stable=True)[:k].tolist()
        ]
