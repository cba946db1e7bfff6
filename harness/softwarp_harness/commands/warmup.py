from collections.abc import Iterable
from itertools import chain
from typing import Annotated

from typer import Argument, Option

from softwarp.spec.hardware import Hardware
from softwarp.spec.settings import get_cache_directory
from softwarp.spec.variants import Launch
from softwarp.system import driver, toolkit
from softwarp_harness import options
from softwarp_harness.cases import KERNEL_OPERATIONS, OPERATIONS, presets
from softwarp_harness.common.pytorch import import_torch
from softwarp_harness.implementations.warmup import (
    compile_launches,
    deduplicate_launches,
    parse_architecture,
    plan_case_launches,
)
from softwarp_harness.terminal import (
    DtypeOption,
    RepeatedOption,
    ShapeOption,
    exit_on_error,
    print_message,
    track_progress,
)


def warmup(
    operations: Annotated[RepeatedOption, Argument(help="The operations. Default: all that need no PyTorch.")] = None,
    arch: Annotated[
        RepeatedOption, Option(help="One or more GPUs, such as sm_90 or H100. Default: the local GPU.")
    ] = None,
    shape: ShapeOption = None,
    preset: Annotated[
        RepeatedOption, Option(help=f"One or more of {', '.join(presets.PRESETS)}. Default: all.")
    ] = None,
    dtype: DtypeOption = None,
) -> None:
    """Compile kernels into the cache in parallel, so that the first call needs no compilation."""
    with exit_on_error():
        names = options.parse_list(options.parse_operation, operations or KERNEL_OPERATIONS)
        for name in names:
            if name in ("training_step", "language_model_step") or OPERATIONS[name].variant_of:
                raise ValueError(f"{name} has no kernels of its own: warm up the operations that it calls")
        shapes = options.parse_shapes(shape or ())
        preset_names = options.parse_list(options.parse_preset, preset or ())
        dtypes = options.parse_list(options.parse_dtype, dtype or presets.DTYPES)
        if not arch and not driver.is_gpu_present():
            raise ValueError("--arch is required on a machine with no GPU, as in --arch sm_90")
        targets = options.parse_list(parse_architecture, arch or ())
        targets = targets or [driver.get_gpu(driver.get_current_device()).hardware]
        for hardware in targets:
            toolkit.check_target(hardware.target)

        for hardware in targets:
            plans = (_plan_operation(name, dtypes, shapes, preset_names, hardware) for name in names)
            launches = deduplicate_launches(chain.from_iterable(plans))
            progress = track_progress([launch.variant.name for launch in launches])
            for _ in zip(progress, compile_launches(launches, hardware.target), strict=True):
                pass
            major, minor = hardware.target
            print_message(f"{len(launches)} kernels for sm_{major}{minor} are in {get_cache_directory()}")


def _plan_operation(
    name: str, dtypes: list[str], shapes: list[tuple[int, ...]], preset_names: list[str], hardware: Hardware
) -> Iterable[Launch]:
    """Return the launches of operation `name`. With no `shapes` and no `preset_names`, use its default presets."""
    if OPERATIONS[name].library == "torch":
        import_torch(name)
    is_last_layer = OPERATIONS[name].multiplies_matrices
    if not shapes and not preset_names:
        preset_names = ["vocabularies"] if is_last_layer else list(presets.PRESETS)
    if is_last_layer:
        from softwarp_harness.costs.last_layer_launches import plan_last_layer

        return plan_last_layer(name, dtypes, shapes, preset_names, hardware)
    cases = presets.list_requested_cases([name], dtypes, shapes, preset_names)
    return (launch for case in cases for launch in plan_case_launches(case, hardware))
