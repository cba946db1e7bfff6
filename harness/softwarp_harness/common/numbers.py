"""Defines the numeric types of run files. msgspec checks their bounds when it reads a file."""

import sys
from typing import Annotated

from msgspec import Meta

NonNegativeInt = Annotated[int, Meta(ge=0, le=2**63 - 1)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
Seconds = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
