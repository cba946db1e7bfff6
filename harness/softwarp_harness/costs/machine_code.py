"""Disassembles the kernels of planned launches and reads their resource usage. It needs no GPU or driver."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cuda import pathfinder

from softwarp.runtime import cubins
from softwarp.spec.hardware import H100
from softwarp.spec.variants import Launch
from softwarp_harness.common.compilers import map_in_compilers

_OPCODE = re.compile(r"^\s*/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)", re.MULTILINE)
_FLOAT64_OPCODE = re.compile(r"D(ADD|FMA|MMA|MNMX|MUL|SETP)\b|.*\.(F64|RCP64H|RSQ64H)\b")


class MachineCode(NamedTuple):
    sass: str
    registers: int
    stack_bytes: int
    shared_bytes: int

    @property
    def opcodes(self) -> list[str]:
        """Return the opcodes with their modifiers, such as `LDG.E.128`, excluding NOP padding."""
        return [opcode for opcode in _OPCODE.findall(self.sass) if opcode != "NOP"]

    @property
    def float64_opcodes(self) -> list[str]:
        return list(filter(_FLOAT64_OPCODE.match, self.opcodes))


def disassemble_launch(launch: Launch, target: tuple[int, int] = H100.target) -> MachineCode:
    """Compile the kernel of `launch` in this process, which must not have NUMBA_ENABLE_CUDASIM set."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "kernel.cubin")
        path.write_bytes(cubins.get_cubin(launch.variant, cubins.get_arg_types(launch.argument), target))
        usage = dict(re.findall(r"(\w+):(\d+)", _run_cuda_tool("cuobjdump", "--dump-resource-usage", path)))
        sass = _run_cuda_tool("nvdisasm", "--print-code", path)
    return MachineCode(sass, int(usage["REG"]), int(usage["STACK"]), int(usage["SHARED"]))


def disassemble_launches(launches: Sequence[Launch], target: tuple[int, int] = H100.target) -> list[MachineCode]:
    """Compile and disassemble the kernels of `launches` in worker processes."""
    return list(map_in_compilers(partial(disassemble_launch, target=target), launches))


def _run_cuda_tool(name: str, *arguments: str | Path) -> str:
    executable = pathfinder.find_nvidia_binary_utility(name)
    if not executable:
        raise RuntimeError(f"reading machine code needs {name}: pip install nvidia-cuda-{name}")
    process = subprocess.run([executable, *arguments], capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{name} exited with status {process.returncode}: {process.stderr}")
    return process.stdout
