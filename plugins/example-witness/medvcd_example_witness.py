"""An example witness: how bright each region of the image is."""

from collections.abc import Callable, Sequence

import numpy as np

from medvcd_sdk import Witness, hookimpl
from medvcd_sdk.plugin.witness import Floats, Sample


class Brightness(Witness):
    """A probe on the brightness of each cell of an 8 × 8 grid."""

    name = "brightness"
    describes_images = True
    needs_model = False

    def measure(self, samples: Sequence[Sample], findings: Sequence[str]) -> Floats:
        cells = [np.asarray(each.image.convert("L").resize((8, 8))).ravel() for each in samples]
        return np.array(cells, np.float32)


@hookimpl
def medvcd_register_witnesses(register: Callable[[type[Witness]], None]) -> None:
    register(Brightness)
