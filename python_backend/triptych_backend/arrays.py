"""Names for the array types that every layer passes around."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float32]
Ints = npt.NDArray[np.int32]
Tensors = dict[str, npt.NDArray[Any]]


def strings(values: Sequence[Any]) -> npt.NDArray[np.object_]:
    """A BYTES tensor. NumPy's own string types would drop trailing zero bytes."""
    return np.array([v.encode() if isinstance(v, str) else v for v in values], np.object_)
