"""Orders the cases for timing, since the time limit may not suffice for all of them."""

from collections.abc import Sequence

from softwarp_harness.cases import OPERATIONS, Case, presets
from softwarp_harness.cases.presets import DTYPES, HEADLINE_OPERATIONS

_FUSED_LOSS = "cross_entropy_with_grad"


def list_headline_cases(input_bytes: int = presets.LARGE_BYTES) -> list[Case]:
    """Return the cases of the README's table: large inputs, few long rows, small calls and the fused last layer."""
    dtype = DTYPES[0]
    column_counts = 10, 1000, 4096, 50257, 128256
    return [
        *(
            presets.make_large_case(name, dtype, columns, input_bytes)
            for name in HEADLINE_OPERATIONS
            for columns in column_counts
        ),
        Case("softmax", dtype, (1, 1_000_000)),
        Case(_FUSED_LOSS, dtype, (8, 152064)),
        Case("softmax", dtype, (64, 1000)),
        Case("torch_cross_entropy", dtype, (64, 1000)),
        *presets.list_timed_cases(["linear_cross_entropy"], [dtype]),
    ]


def list_further_cases(input_bytes: int = presets.LARGE_BYTES) -> list[Case]:
    """Return the other cases: those with a target against the peers, then against the copy rate, then the rest."""

    def list_default_cases(names: Sequence[str], dtypes: Sequence[str] = DTYPES[:1], brief: bool = False) -> list[Case]:
        return presets.list_timed_cases(names, dtypes, brief, input_bytes)

    def list_preset_cases(preset: str, names: Sequence[str] = HEADLINE_OPERATIONS) -> list[Case]:
        return presets.list_requested_cases(names, DTYPES[:1], (), [preset], input_bytes)

    memory_bound = [name for name, operation in OPERATIONS.items() if not operation.multiplies_matrices]
    peer_target_cases = [
        *list_preset_cases("classifiers", [_FUSED_LOSS]),
        *list_preset_cases("decoding"),
        *list_preset_cases("small", [*HEADLINE_OPERATIONS, "torch_cross_entropy"]),
        *list_default_cases(["linear_cross_entropy_768", "linear_cross_entropy_ignored", "language_model_step"]),
    ]
    copy_target_cases = [
        *list_default_cases(memory_bound, brief=True),
        *list_default_cases(HEADLINE_OPERATIONS, DTYPES),
        *list_default_cases(["linear_token_stats", "linear_gather_log_softmax", "linear_distillation_loss"]),
        *list_preset_cases("vocabularies"),
        *list_preset_cases("classifiers"),
        *list_preset_cases("attention"),
        *list_default_cases(memory_bound, DTYPES),
    ]
    headline_cases = list_headline_cases(input_bytes)
    cases = dict.fromkeys([*peer_target_cases, *copy_target_cases, *list_default_cases(list(OPERATIONS), DTYPES)])
    return [case for case in cases if case not in headline_cases]
