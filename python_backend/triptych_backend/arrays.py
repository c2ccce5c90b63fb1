"""Names for the array types that every layer passes around."""

from typing import Any

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float32]
Ints = npt.NDArray[np.int32]
Tensors = dict[str, npt.NDArray[Any]]
