"""The state of a reduction is a named tuple whose annotations say how each field is combined.

    class SumExp(NamedTuple):
        max: Annotated[float, MAX]
        sum_exp: Annotated[float, SUM]

To combine two states, the `MAX` fields are combined first. The operation's `rescale` then adjusts each state's other
fields to those maxima, and they are combined too. A `float` has the compute dtype, and an `int` has 32 bits.
"""

from enum import Enum
from functools import cache
from typing import Any, NamedTuple, get_type_hints

type State = Any  # an instance of such a named tuple

NO_INDEX = 1 << 30  # greater than every valid index


class ReductionOp(Enum):
    MAX = "max"
    SUM = "sum"
    MIN = "min"
    THREAD_LOCAL = "thread_local"  # it is not combined, and stays in the thread's partial state


MAX = ReductionOp.MAX
SUM = ReductionOp.SUM
MIN = ReductionOp.MIN
THREAD_LOCAL = ReductionOp.THREAD_LOCAL


class OnlyWith(NamedTuple):
    """A field with this annotation is exchanged and stored only if `feature` is enabled."""

    feature: str


class Field(NamedTuple):
    name: str
    is_index: bool
    reduction_op: ReductionOp
    only_with: str | None


@cache
def get_state_fields(state: type) -> tuple[Field, ...]:
    """Return the fields of the state type `state`, with their annotations parsed."""
    fields = []
    for name, hint in get_type_hints(state, include_extras=True).items():
        rule, *conditions = hint.__metadata__
        only_with = conditions[0].feature if conditions else None
        fields.append(Field(name=name, is_index=hint.__origin__ is int, reduction_op=rule, only_with=only_with))
    return tuple(fields)
