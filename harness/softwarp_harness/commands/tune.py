import time
from typing import Annotated

from typer import Argument, Option

from softwarp.planning.layouts.choice import LayoutChoice
from softwarp.planning.layouts.policy import get_policy_path
from softwarp.spec.settings import get_policy_directory
from softwarp.system import driver
from softwarp_harness import options
from softwarp_harness.benchmarking.benchmark_plan import require_gpu
from softwarp_harness.benchmarking.hardware import describe_hardware
from softwarp_harness.cases import KERNEL_OPERATIONS, presets
from softwarp_harness.terminal import RepeatedOption, check_finite, exit_on_error, print_message
from softwarp_harness.tuning.policy_file import read_for_update, save_entry
from softwarp_harness.tuning.search import Search, run_searches, start_search


def tune(
    operations: Annotated[RepeatedOption, Argument(help="Default: softmax and cross_entropy_with_grad.")] = None,
    shape: Annotated[RepeatedOption, Option(help="Such as 4096x50257, or 32x10,64x1000 for two.")] = None,
    preset: Annotated[RepeatedOption, Option(help=f"Of {', '.join(presets.PRESETS)}. Default: all.")] = None,
    dtype: Annotated[RepeatedOption, Option(help="Such as f32. Default: bfloat16.")] = None,
    minutes: Annotated[float, Option(min=0, callback=check_finite, help="No new shape starts after this.")] = 7,
    mebibytes: Annotated[float, Option(min=0.001, callback=check_finite, help="The size of presets' inputs.")] = 256,
) -> None:
    """Time candidate layouts on this GPU, and save each clear winner in your policy, which new processes use."""
    deadline = time.monotonic() + 60 * minutes
    with exit_on_error():
        names = options.parse_list(options.parse_operation, operations or presets.HEADLINE_OPERATIONS)
        if composite := [name for name in names if name not in KERNEL_OPERATIONS]:
            raise ValueError(f"{composite[0]} has no layout of its own: tune the operations that it calls")
        shapes = options.parse_shapes(shape or ())
        preset_names = options.parse_list(options.parse_preset, preset or (() if shapes else list(presets.PRESETS)))
        dtypes = options.parse_list(options.parse_dtype, dtype or ["bfloat16"])
        cases = presets.list_requested_cases(names, dtypes, shapes, preset_names, int(mebibytes * 2**20))
        require_gpu("tuning")
        hardware = driver.get_gpu(driver.get_current_device()).hardware
        gpu_name = describe_hardware()["name"]
        path = get_policy_path(get_policy_directory(), hardware.target)
        read_for_update(path)
        searches = [start_search(case, hardware) for case in dict.fromkeys(cases)]

        completed_count = 0
        saved_count = 0
        for search in run_searches(searches, hardware, deadline):
            if entry := search.winner:
                save_entry(path, entry, gpu_name)
                saved_count += 1
            completed_count += 1
            _print_search(search)
    if remaining := searches[completed_count:]:
        print_message(f"The time limit left {len(remaining)} shapes untuned, starting with {remaining[0].case}.")
    print_message(f"{saved_count} of {completed_count} shapes got a faster layout. The policy is {path}")


def _print_search(search: Search) -> None:
    current_seconds = search.seconds[None]
    outcome = "no candidate is clearly faster"
    if entry := search.winner:
        seconds = search.seconds[entry.layout]
        outcome = f"{seconds * 1e6:.1f} µs ({current_seconds / seconds:.2f}x) with {_format_choice(entry.layout)}"
    print_message(f"{search.case}: {current_seconds * 1e6:.1f} µs now; {outcome}")
    for choice, failure in search.failures.items():
        print_message(f"  {_format_choice(choice)} failed: {failure}")


def _format_choice(choice: LayoutChoice) -> str:
    text = f"{choice.name}, {choice.threads_per_block} threads per block, {choice.threads_per_row} per row"
    if choice.name != "register":
        text += f", batch {choice.batch_size}"
    return f"{text}, {choice.cache_hint}" if choice.cache_hint else text
