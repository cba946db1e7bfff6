"""Registers an operator with `torch.library`, and selects how each call of it runs.

Arguments are passed in one dictionary, by name. A call on ordinary tensors in eager mode bypasses PyTorch's dispatcher,
whose Python layers would more than double its host cost. Every other call needs the dispatcher: it traces, materializes
zero tensors and negative views, and waits for the result of a collective.
"""

import re
from collections.abc import Buffer, Callable, Collection, Sequence
from copy import deepcopy
from itertools import compress
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from softwarp.runtime.host import convert_to_numpy
from softwarp.spec.operations import Operation
from softwarp.spec.options import Number, check_number
from softwarp.torch.cpu import get_executor
from softwarp.torch.dtensor import call_operation_on_shards
from softwarp.torch.internals import get_raw_apply, is_transforming
from softwarp.torch.rows import unwrap_single_axis
from softwarp.torch.scalars import is_dynamic_scalar, to_scalar
from softwarp.torch.tensors import DispatchPath, check_tensor, is_eager, select_dispatch_path
from softwarp.torch.transforms import call_under_transform, make_autograd_function, register_for_transforms

type Arguments = dict[str, Any]
type Forward = Callable[[Arguments], Sequence[Tensor]]
type Backward = Callable[[Arguments, Collection[str], Arguments], Arguments]
type SelectSaved = Callable[[Arguments, Collection[str], Sequence[Tensor]], Arguments]

_NUMBER_SUFFIX = "_number"
_IMMUTABLE_TYPES = frozenset({type(None), bool, int, float, str, torch.dtype})  # faster to test than `isinstance`


class Operator:
    """Registers a `torch.library` operator in the namespace `softwarp`. Calling it returns a sequence of its outputs.

    Parameters
    ----------
    schema : str
        The signature in PyTorch's schema language, with named outputs. The additional type `Number` is a float, None
        or a tensor. It is registered as two parameters, `Tensor? NAME` and `float? NAME_number`.
    operation : Operation, optional
        The declaration in `softwarp.ops` that validates the options and names the axes of DTensors.
    forward, fake : callable
        Each takes the arguments, where None may be a missing key, and returns the outputs. `fake` allocates them with
        the same shapes, strides and dtypes, and computes nothing.
    backward : callable, optional
        `backward(saved, needs_grad, grad_outputs)` returns the gradients by name, for the input names in `needs_grad`.
        All but one of `grad_outputs` may be None. Without it, differentiating raises NotImplementedError.
    select_saved : callable, optional
        `select_saved(arguments, needs_grad, outputs)` returns `saved`. The default saves all arguments.
    non_differentiable : collection of str, or callable
        The names of the outputs that have no gradient, or a function of the arguments that returns them.
    decomposition : callable, optional
        It takes the arguments as keywords, and computes the outputs with PyTorch's functions. With it, the operator
        also accepts DTensors and tensors that no kernel can read.
    """

    def __init__(
        self,
        schema: str,
        operation: Operation | None = None,
        *,
        forward: Forward,
        fake: Forward,
        backward: Backward | None = None,
        select_saved: SelectSaved | None = None,
        non_differentiable: Collection[str] | Callable[[Arguments], Collection[str]] = (),
        decomposition: Callable[..., Sequence[Tensor]] | None = None,
    ) -> None:
        self.name, _, signature = schema.partition("(")
        parameters, _, outputs = signature.partition(") -> ")
        self.operation: Any = operation
        self._forward = forward
        self._fake = fake
        self._backward = backward
        self._select_saved = select_saved
        self._non_differentiable = non_differentiable
        self._decomposition: Any = decomposition
        self._output_names = tuple(re.findall(r"Tensor (\w+)", outputs))
        self._types = {name: type_name for type_name, name in map(str.split, parameters.split(","))}
        self._tensor_names = [name for name, type_name in self._types.items() if type_name in ("Tensor", "Tensor?")]
        self._number_names = [name for name, type_name in self._types.items() if type_name == "Number"]
        self._scalar_only_names = frozenset(self._number_names).difference(operation.arrays if operation else ())
        self._options = [option for option in operation.options if option.name in self._types] if operation else []

        parameters = re.sub(r"\bNumber (\w+)", rf"Tensor? \1, float? \1{_NUMBER_SUFFIX}", parameters)
        self._flat_names = tuple(parameter.split()[1] for parameter in parameters.split(","))
        returns = ", ".join(["Tensor"] * len(self._output_names))
        definition = torch.library.custom_op(
            f"softwarp::{self.name}", self._run_registered, mutates_args=(), schema=f"({parameters}) -> ({returns})"
        )
        definition.register_fake(self._run_fake)
        definition.register_autograd(self.backward, setup_context=self._setup_context)
        register_for_transforms(self.name, self._setup_context, self.backward)
        self._overload = getattr(torch.ops.softwarp, self.name).default
        eager_function = make_autograd_function(self.name, forward=self._record_eager, backward=self.backward)
        self._apply_eager = get_raw_apply(eager_function)

    def __call__(self, arguments: Arguments) -> Sequence[Tensor]:
        tensors = self.get_tensors(arguments)
        # With this shortcut, softmax takes 77,000 host instructions instead of 190,000, and with its backward pass
        # 354,000 instead of 817,000 (callgrind, PyTorch 2.16, the emulator's driver).
        if is_eager(*tensors.values()) and self._scalar_only_names.isdisjoint(tensors):
            for tensor in tensors.values():
                if tensor.requires_grad and torch.is_grad_enabled():
                    return self._apply_eager(*tensors.values(), (arguments, tensors))
            return self._forward(arguments)
        path = select_dispatch_path(*tensors.values()) if self._decomposition else DispatchPath.KERNELS
        if path is DispatchPath.DECOMPOSITION:
            return self.call_decomposition(arguments)
        if path is DispatchPath.DTENSOR:
            return self.call_on_dtensors(arguments)
        return self._call_dispatcher(arguments)

    def get_tensors(self, arguments: Arguments) -> dict[str, Tensor]:
        """Return the arguments that are tensors. Raise TypeError if a `Tensor` parameter has any other value."""
        tensors = {}
        for name in self._tensor_names:
            value = arguments.get(name)
            if value is not None:
                if type(value) is not Tensor:
                    check_tensor(name, value)
                tensors[name] = value
        for name in self._number_names:
            value = arguments.get(name)
            if type(value) not in _IMMUTABLE_TYPES and isinstance(value, Tensor):
                tensors[name] = value
        return tensors

    def call_decomposition(self, arguments: Arguments) -> Sequence[Tensor]:
        arguments = self._validate_options(arguments)
        for option in self._options:
            if type(arguments.get(option.name)) is float:  # the runtime, which checks ranges, is not called
                option.check_value(arguments[option.name])
        return self._decomposition(**arguments)

    def call_on_dtensors(self, arguments: Arguments) -> Sequence[Tensor]:
        return call_operation_on_shards(self, self.operation, arguments)

    def _validate_options(self, arguments: Arguments) -> Arguments:
        """Check and convert the options. The range of a number is not checked, since a tracer may not know it."""
        arguments = arguments.copy()
        for option in self._options:
            name = option.name
            if name not in arguments:
                continue
            value = arguments[name]
            if value is None or not isinstance(option, Number):
                arguments[name] = option.check_value(value)
            elif not isinstance(value, Tensor):
                arguments[name] = to_scalar(name, value)
            elif name not in self.operation.arrays and (value.requires_grad or not is_dynamic_scalar(value)):
                check_number(name, value)
        return arguments

    # The dispatcher, which passes arguments by position

    def _call_dispatcher(self, arguments: Arguments) -> Sequence[Tensor]:
        arguments = self._validate_options(arguments)
        inputs: list[Any] = []
        for name, type_name in self._types.items():
            value = arguments.get(name)
            if type_name == "Number":
                inputs += (value, None) if isinstance(value, Tensor) else (None, value)
            elif name == "axis":
                inputs.append(list(value) if isinstance(value, tuple) else [value])
            else:
                inputs.append(value)
        if not is_transforming():
            outputs = self._overload(*inputs)
        elif torch.compiler.is_dynamo_compiling():
            from softwarp.torch.dynamo_leaf import call_untraced

            outputs = call_untraced(self.name, *inputs)
        else:
            outputs = call_under_transform(self.name, *inputs)
        return (outputs,) if len(self._output_names) == 1 else outputs

    def _name_inputs(self, inputs: Sequence[Any]) -> Arguments:
        pairs = zip(self._flat_names, inputs, strict=True)
        arguments = {name.removesuffix(_NUMBER_SUFFIX): value for name, value in pairs if value is not None}
        if "axis" in arguments:
            arguments["axis"] = unwrap_single_axis(arguments["axis"])
        return arguments

    def _run_registered(self, *inputs: Any) -> Any:
        arguments = self._name_inputs(inputs)
        for name, tensor in self.get_tensors(arguments).items():
            is_number = name in self._number_names and is_dynamic_scalar(tensor)
            arguments[name] = tensor.item() if is_number else tensor.to_dense()  # an upstream gradient may be sparse
        outputs = self._forward(arguments)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _run_fake(self, *inputs: Any) -> Any:
        arguments = self._name_inputs(inputs)
        for name, tensor in self.get_tensors(arguments).items():
            # One meta tensor selects this function, whose outputs on a real device would be uninitialized memory.
            if tensor.is_meta and not inputs[0].is_meta:
                raise ValueError(f"{name} must be on the CPU or a CUDA device, not on meta")
        outputs = self._fake(arguments)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    # Autograd

    def _setup_context(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        outputs = (output,) if len(self._output_names) == 1 else output
        self.save_context(ctx, self._flat_names, self._name_inputs(inputs), outputs)

    def _record_eager(self, ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        arguments, tensors = inputs[-1]
        outputs = tuple(self._forward(arguments))
        self.save_context(ctx, (*tensors, ""), arguments, outputs)
        return outputs

    def save_context(
        self, ctx: Any, input_names: Sequence[str], arguments: Arguments, outputs: Sequence[Tensor]
    ) -> None:
        """Prepare `ctx` for `backward`. `input_names` names the inputs of the `autograd.Function`, in order."""
        constant_names = self._non_differentiable
        if callable(constant_names):
            constant_names = constant_names(arguments)
        if len(outputs) > 1:
            ctx.mark_non_differentiable(*compress(outputs, [name in constant_names for name in self._output_names]))
            ctx.set_materialize_grads(False)  # autograd would allocate zeros for each unused output
        if self._backward is None:
            arguments = {}
        elif self._select_saved:
            arguments = self._select_saved(arguments, list(compress(input_names, ctx.needs_input_grad)), outputs)
        # Tensors go through `save_for_backward`, since checkpointing frees no others.
        options = arguments.copy()
        tensors = {}
        for name, value in arguments.items():
            if type(value) in _IMMUTABLE_TYPES:
                continue
            if isinstance(value, Tensor):
                tensors[name] = value
                options[name] = None
            else:
                options[name] = _copy_host_array(name, value)
        ctx.save_for_backward(*tensors.values())
        ctx.softwarp_state = options, tuple(tensors), input_names, constant_names

    def backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        """Return the gradient of each positional input of an `autograd.Function` that called `save_context`."""
        _, _, input_names, constant_names = ctx.softwarp_state
        grad_outputs = dict(zip(self._output_names, grads, strict=True))
        for name, grad in grad_outputs.items():
            if grad is not None and name not in constant_names:
                break
        else:
            return (None,) * len(input_names)
        if self._backward is None:
            raise NotImplementedError(
                f"softwarp::{self.name} is not differentiable: softwarp's losses have no second derivative, "
                "so use PyTorch's own function"
            )
        needs_grad = list(compress(input_names, ctx.needs_input_grad))
        return tuple(map(self._backward(load_saved(ctx), needs_grad, grad_outputs).get, input_names))


def load_saved(ctx: Any) -> Arguments:
    """Return a new dictionary of the values that `Operator.save_context` stored."""
    options, tensor_names, _, _ = ctx.softwarp_state
    saved = options.copy()
    saved.update(zip(tensor_names, ctx.saved_tensors, strict=True))
    return saved


def _copy_host_array(name: str, value: Any) -> Any:
    """Copy a list or an array, which the caller could modify before the backward pass without autograd noticing."""
    if isinstance(value, list | tuple):
        return deepcopy(value)
    is_array = hasattr(value, "__array__") or hasattr(value, "__dlpack__") or isinstance(value, Buffer)
    return convert_to_numpy(name, value).copy() if is_array and not isinstance(value, Real) else value


def make_forward(operation: Operation, out_like: str | None = None, **fixed_options: Any) -> Forward:
    """Return a `forward` function that executes `operation` with the additional `fixed_options`.

    The first output has the strides of `torch.empty_like` of the argument named `out_like`, or else is contiguous.
    """
    first_name = operation.inputs[0].name

    def run_operation(arguments: Arguments) -> list[Tensor]:
        first_input = arguments[first_name]
        if fixed_options:
            arguments = arguments | fixed_options
        if out_like and not (arguments[out_like].is_contiguous() and first_input.is_contiguous()):
            arguments = arguments | {"out": torch.empty_like(arguments[out_like])}
        outputs = get_executor(first_input)(operation, **arguments)
        if not out_like:
            outputs[0] = outputs[0].contiguous()
        return outputs

    return run_operation
