"""Compares the results of the cases with the stored digests, or with their error bounds."""

import hashlib
import json
from contextlib import closing
from pathlib import Path

import numpy as np

from softwarp_harness.common.outputs import FileFormat, write_atomically
from softwarp_harness.common.processes import WorkerProcess
from softwarp_harness.qualifying.conformance.bounds import find_bound_violations
from softwarp_harness.qualifying.conformance.cases import InstructionCase, get_cases
from softwarp_harness.qualifying.conformance.execution import Results, run_cases
from softwarp_harness.qualifying.conformance.operands import FLOAT_DTYPES, decode_elements, generate_operands
from softwarp_harness.qualifying.steps import Status, StepResult

RESULTS_FILE = "instructions.json"
RESULTS_FORMAT = FileFormat("a file of instruction results", required_keys=("instruction_results",))
DIGESTS_PATH = Path(__file__).with_name("digests.json")
_STEP_NAME = "instructions"


def check_instructions(output_directory: Path, deadline: float) -> StepResult:
    """Run the cases on the GPU, save their results in `output_directory`, and compare them with the emulator's."""
    with closing(WorkerProcess(deadline)) as process:
        try:
            results = process.call_function(run_cases)
        except RuntimeError as error:
            return StepResult(_STEP_NAME, Status.FAILED, str(error))
    if not results:
        return StepResult(_STEP_NAME, Status.MISSING, "comparing them with the emulator needs compute capability 9.0")
    path = output_directory / RESULTS_FILE
    save_results(path, results)
    if names := find_mismatches(results):
        message = f"{len(names)} of {len(results)} differ from the emulator or exceed their bound ({', '.join(names)})"
        return StepResult(_STEP_NAME, Status.FAILED, f"{message}: for details, run `python -m {__package__} {path}`")
    exact_count = len(compute_digests(results))
    message = f"{exact_count} match the emulator bit for bit, and {len(results) - exact_count} are within their bounds"
    return StepResult(_STEP_NAME, Status.OK, message)


def save_results(path: Path, results: Results) -> None:
    encoded_results = {name: bits.tobytes().hex() for name, bits in results.items()}
    write_atomically(path, json.dumps({"instruction_results": encoded_results}), RESULTS_FORMAT)


def load_results(path: Path) -> Results:
    """Return the results that `save_results` wrote to `path`, or raise ValueError if it holds something else."""
    if not (path.is_file() and RESULTS_FORMAT.matches_file(path)):
        raise ValueError(f"the path must name the {RESULTS_FILE} of `softwarp qualify`: got {path}")
    encoded_results = json.loads(path.read_bytes())["instruction_results"]
    return {name: np.frombuffer(bytes.fromhex(text), np.uint64) for name, text in encoded_results.items()}


def find_mismatches(results: Results) -> list[str]:
    """Return the names of the exact cases whose digest is not the stored one, and of the others that are inaccurate."""
    stored_digests = json.loads(DIGESTS_PATH.read_bytes())
    digests = compute_digests(results)
    return [
        name
        for name, bits in results.items()
        if (
            digests[name] != stored_digests.get(name)
            if name in digests
            else find_bound_violations(get_cases()[name], bits).any()
        )
    ]


def compute_digests(results: Results) -> dict[str, str]:
    """Return a hash of the specified result bits of each exact case."""
    return {
        name: hashlib.sha256(_clear_unspecified_bits(get_cases()[name], bits).tobytes()).hexdigest()[:12]
        for name, bits in results.items()
        if not get_cases()[name].is_approximate
    }


def find_differing_threads(case: InstructionCase, bits: np.ndarray, emulated_bits: np.ndarray) -> np.ndarray:
    """Return the indices of the threads whose result in `bits` makes `case` a mismatch."""
    if case.is_approximate:
        return np.flatnonzero(find_bound_violations(case, bits))
    is_different = _clear_unspecified_bits(case, bits) != _clear_unspecified_bits(case, emulated_bits)
    return np.flatnonzero(is_different.any(axis=1))


@np.errstate(invalid="ignore")
def _clear_unspecified_bits(case: InstructionCase, bits: np.ndarray) -> np.ndarray:
    """Return the bits of each element, but all ones for a NaN, or for an integer division by zero or with overflow."""
    elements = decode_elements(bits, case.result_type)
    is_unspecified = np.zeros(elements.shape, bool)
    if case.result_type.removesuffix("x2") in FLOAT_DTYPES:
        is_unspecified = np.isnan(elements)
    elif case.name.startswith(("div.", "rem.")):
        dividend, divisor = (decode_elements(row, case.result_type) for row in generate_operands(case.input_types)[:2])
        is_unspecified = (divisor == 0) | ((dividend == np.iinfo(dividend.dtype).min) & (divisor == -1))
    element_bits = elements.view(f"u{elements.itemsize}")
    element_bits[is_unspecified] = np.iinfo(element_bits.dtype).max
    return element_bits
