"""A launch builder collects the arrays and flags of one operation until its launches are planned."""

from dataclasses import dataclass, field
from typing import Any

from softwarp.planning.operands import Operand
from softwarp.spec.arguments import Matrix, Placeholder, Record, Vector
from softwarp.spec.operations import Features, Operation
from softwarp.spec.records import make_record
from softwarp.spec.settings import get_number_names


@dataclass
class LaunchBuilder:
    operation: Operation
    compile_flags: set[str] = field(default_factory=set)
    fragment_inputs: dict[str, Operand] = field(default_factory=dict)  # per element, in the first input's shape
    outputs: dict[str, Operand] = field(default_factory=dict)  # per element
    vectors: dict[str, tuple[str, Vector | Matrix]] = field(default_factory=dict)  # the other arrays, with dtypes
    integers: dict[str, int] = field(default_factory=dict)
    entry_shape: tuple[int, ...] = ()  # of the arrays of entries, if there are any

    @property
    def features(self) -> Features:
        dtypes = {name: operand.dtype for name, operand in self.fragment_inputs.items()}
        dtypes |= {name: dtype for name, (dtype, _) in self.vectors.items()}
        return Features(compile_flags=tuple(sorted(self.compile_flags)), dtypes=tuple(sorted(dtypes.items())))

    def add_vector(self, name: str, operand: Operand, axes: tuple[int, ...]) -> None:
        self.vectors[name] = operand.dtype, operand.as_vector(axes)

    def make_operand_record(self) -> Record:
        return make_record("Operands", {name: vector for name, (_, vector) in sorted(self.vectors.items())})

    def make_number_record(self, compute_dtype: str) -> Record:
        placeholders: dict[str, Any] = {
            name: Placeholder(index, compute_dtype) for index, name in enumerate(get_number_names(self.operation))
        }
        return make_record("Numbers", placeholders | self.integers)
