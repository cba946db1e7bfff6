"""Tests softwarp under `torch.compile`."""

from functools import partial

import numpy as np
import pytest

import softwarp as sw
from torch_support import GPU_IF_AVAILABLE, assert_same_results, make_example_calls, make_labels, make_normal, torch

import softwarp.torch as F  # isort: skip
from torch._dynamo.testing import CompileCounterWithBackend  # isort: skip

pytestmark = GPU_IF_AVAILABLE
CALLS = make_example_calls(F)
NUMERIC_OPTIONS = "temperature", "label_smoothing", "z_loss", "softcap", "beta", "divisor"


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
def test_array_functions_under_compile_run_outside_the_graph():
    x = make_normal(2, 9).detach().sigmoid()
    second_operands = {
        "token_stats": make_labels(9, 2),
        "gather": make_labels(9, 2)[:, None],
        "backward": x / 2,
        "cross_entropy": x / 2,
        "distillation": x / 2,
    }

    def call_all_functions(x):
        results = []
        for function, others in calls:
            results.append(function(x, *others))
        return results

    calls = [
        (getattr(sw, name), [array for word, array in second_operands.items() if word in name][:1])
        for name in sw.__all__
        if name.islower() and name != "gather_log_softmax_backward"
    ]
    calls.append((partial(sw.gather_log_softmax_backward, x[:, :1]), [second_operands["gather"]]))
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(call_all_functions, backend=record_graph)(x)
    torch.testing.assert_close(compiled, call_all_functions(x), rtol=0, atol=0)
    assert not [node for graph in graphs for node in graph.graph.nodes if node.op.startswith("call")]


def test_array_function_with_fullgraph_raises_and_names_softwarp_torch():
    with pytest.raises(RuntimeError, match=r"those of softwarp\.torch compile"):
        torch.compile(lambda x: sw.softmax(x), fullgraph=True, backend="eager")(make_normal(2, 9).detach())


@pytest.mark.parametrize("name", CALLS)
def test_torch_functions_under_functionalize_match_eager(name):
    function, tensors, options = CALLS[name]
    with torch.no_grad():
        torch.testing.assert_close(
            torch.func.functionalize(function)(**tensors, **options), function(**tensors, **options)
        )


def test_compiled_func_grad_matches_eager():
    def call_all_functions(x):
        total = 0
        for function, tensors, options in CALLS.values():
            input_name = "logits" if "logits" in tensors else "input"
            total = total + function(**{**tensors, input_name: x}, **options).square().sum()
        return total

    x = make_normal(3, 5).detach()
    gradient = torch.func.grad(call_all_functions)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(gradient, fullgraph=True, backend="aot_eager")(x), gradient(x))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_compiled_vmap_and_jacrev_match_pytorch():
    def compute_derivatives(module, x, y):
        per_sample = torch.func.vmap(torch.func.grad(module.cross_entropy))(x, y)
        return per_sample, torch.func.jacrev(torch.func.grad(lambda row: module.softmax(row, 0)[0]))(x[0])

    arguments = make_normal(2, 3).detach(), make_labels(3, 2)
    compiled = torch.compile(compute_derivatives, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(F, *arguments), compute_derivatives(torch.nn.functional, *arguments))


def test_compiled_jvp_of_sigmoid_raises():
    def compute_tangent(x):
        return torch.func.jvp(F.sigmoid, (x,), (x,))[1]

    with pytest.raises(RuntimeError, match="jvp"):
        torch.compile(compute_tangent, backend="aot_eager")(make_normal(3).detach())


@pytest.mark.parametrize("name", ["softmax", "token_stats", "distillation", "soft", "linear", "parallel"])
def test_changing_numeric_options_compile_twice_and_are_range_checked(name):
    function, tensors, options = CALLS[name]
    if name == "soft":
        options = options | {"divisor": 2.5}
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, fullgraph=True, backend=counter)
    changing_names = [option_name for option_name in NUMERIC_OPTIONS if option_name in options]
    for step in range(3):
        options = options | {option_name: (step + index + 1) / 9 for index, option_name in enumerate(changing_names)}
        assert_same_results(compiled, function, **tensors, **options, tolerance=1e-13)
    if "z_loss" in options:  # these values select other kernels, with fewer fields in their states
        assert_same_results(compiled, function, **tensors, **options | {"label_smoothing": 0.0, "z_loss": 0.0})
    for option_name in changing_names:
        with pytest.raises(ValueError, match=option_name):
            compiled(**tensors, **options | {option_name: -1.5})
    assert counter.frame_count == 2


@pytest.mark.parametrize(("number_type", "backend"), [(int, "eager"), (float, "eager"), (np.float64, "aot_eager")])
def test_softmax_temperature_schedule_of_any_number_type_compiles_at_most_twice(number_type, backend):
    counter = CompileCounterWithBackend(backend)
    function = partial(F.softmax, dim=1)
    compiled = torch.compile(function, fullgraph=True, backend=counter)
    for step in range(2, 6):
        assert_same_results(compiled, function, make_normal(3, 5), temperature=number_type(step))
    assert counter.frame_count <= 2


def test_loss_module_with_changing_label_smoothing_compiles_twice():
    module = F.CrossEntropyLoss()
    counter = CompileCounterWithBackend("eager")
    compiled = torch.compile(module, fullgraph=True, backend=counter)
    for step in range(1, 5):
        module.label_smoothing = step / 10
        assert_same_results(compiled, module, make_normal(3, 5), make_labels(5, 3))
    assert counter.frame_count == 2


def test_torch_functions_with_dynamic_shapes_compile_once():
    def combine_losses(x, y, dim, ignore_index):
        rows = F.logsumexp(x, dim, causal=True) + F.token_stats(x, y, dim, ignore_index=ignore_index).entropy
        return rows * F.vocab_parallel_cross_entropy(x, y, class_start=0, num_classes=5, ignore_index=ignore_index)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(combine_losses, fullgraph=True, dynamic=True, backend=counter)
    for rows in (3, 4):
        assert_same_results(compiled, combine_losses, make_normal(rows, 5), make_labels(5, rows), -1, -100)
    assert counter.frame_count == 1


def test_compiled_softmax_passes_constant_temperature_as_number():
    """A CPU tensor in the graph would prevent its capture as a CUDA graph."""
    counter = CompileCounterWithBackend("eager")
    torch.compile(lambda x: F.softmax(x, 1, temperature=0.7), fullgraph=True, backend=counter)(make_normal(3, 5))
    calls = [node.target for node in counter.graphs[0].graph.nodes if node.op == "call_function"]
    assert calls == [torch.ops.softwarp.softmax.default]


def test_compiled_softmax_rejects_boolean_temperature():
    with pytest.raises(TypeError, match="temperature must be a number"):
        torch.compile(lambda x: F.softmax(x, 1, temperature=True), backend="eager")(make_normal(3, 5))
