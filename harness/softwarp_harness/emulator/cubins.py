"""Maps a cubin to a host library. The emulator runs the cubin's PTX, and reads only resource usage from the cubin."""

import ctypes
import os
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from softwarp_harness.emulator import fatbins, toolchain
from softwarp_harness.emulator.gpus import Gpu
from softwarp_harness.emulator.ptx.translation import Resources, translate_module

_ELF_MAGIC = b"\x7fELF"
_FATBIN_MAGIC = b"\x50\xed\x55\xba"
_FATBIN_HEADER = struct.Struct("<6xHQ")  # the lengths of the header and of the rest
_CUDA_MACHINE = struct.pack("<H", 190)  # `e_machine`, at byte 18 of a cubin
_ELF_HEADER = struct.Struct("<8xB23xQQI2x5H")
_SECTION_HEADER = struct.Struct("<I20xQQ")
_SYMBOL_BYTES = 24
_SIZED_RECORD_FORMAT = 4  # in an `.nv.info` record of this format, the 16-bit field is the payload's length
_REGISTER_COUNT_ATTRIBUTE = 0x2F
_STACK_SIZE_ATTRIBUTE = 0x12
_ENTRY = re.compile(r"\.entry\s+([\w$]+)")
_MARKER = "softwarp_selected_"


def read_image(address: int) -> bytes:
    """Return the cubin, fatbin or PTX at `address`. The driver API passes no length, so the content gives it."""
    magic = ctypes.string_at(address, 4)
    if magic == _FATBIN_MAGIC:
        return ctypes.string_at(address, sum(_FATBIN_HEADER.unpack(ctypes.string_at(address, _FATBIN_HEADER.size))))
    if magic != _ELF_MAGIC:
        return ctypes.string_at(address)
    return ctypes.string_at(address, _compute_elf_size(ctypes.string_at(address, _ELF_HEADER.size)))


def read_image_file(path: bytes) -> bytes:
    """Return the cubin, fatbin or PTX in the file `path`."""
    image = Path(os.fsdecode(path)).read_bytes()
    if image.startswith(_ELF_MAGIC) and (len(image) < _ELF_HEADER.size or len(image) < _compute_elf_size(image)):
        raise RuntimeError(f"{os.fsdecode(path)} is truncated: it has {len(image)} bytes")
    return image


def _compute_elf_size(image: bytes) -> int:
    header = _ELF_HEADER.unpack_from(image)
    _, program_offset, section_offset, _, program_size, program_count, section_size, section_count, _ = header
    return max(program_offset + program_count * program_size, section_offset + section_count * section_size)


def save_ptx(cubin: bytes, ptx: bytes) -> None:
    """Store `ptx` on disk as the source of `cubin`, since a later process may load `cubin` from a compiler's cache."""
    toolchain.ensure_cached(_get_ptx_filename(cubin), lambda: ptx.replace(b"\0", b""))


def build_host_library(image: bytes, gpu: Gpu) -> Path:
    """Return the path of the shared library that runs `image`, which is a cubin, a fatbin or PTX, as `gpu` would."""
    return toolchain.build_kernel_library(gpu.architecture.encode() + image, lambda: _translate_image(image, gpu))


def _translate_image(image: bytes, gpu: Gpu) -> str:
    if image.startswith(_FATBIN_MAGIC):
        image = fatbins.extract_ptx(image, gpu)
    is_cubin = image.startswith(_ELF_MAGIC) and image[18:20] == _CUDA_MACHINE
    if not is_cubin:
        if image.startswith(_ELF_MAGIC) or not re.search(rb"\.target\s+sm_", image):
            raise RuntimeError(f"the module is not PTX, a cubin or a fatbin: {fatbins.describe_ptx_flag(gpu)}")
        text = image.rstrip(b"\0").decode(errors="replace")
        return translate_module(text, _compute_resources(text, gpu))
    major, minor = _read_capability(image)
    if major != gpu.capability[0] or minor > gpu.capability[1]:
        raise RuntimeError(f"a cubin for sm_{major}{minor} does not load on {gpu.architecture}")
    ptx_path = toolchain.get_emulator_cache_directory() / _get_ptx_filename(image)
    # With -lineinfo, a cubin embeds its PTX as null-terminated lines, without the `.loc` directives.
    ptx = ptx_path.read_bytes() if ptx_path.exists() else _read_sections(image).get(".nv_debug_ptx_txt")
    if not ptx:
        raise RuntimeError(
            f"the cubin has machine code alone: {fatbins.describe_ptx_flag(gpu)}. "
            "If a compiler's cache supplied it, clear that cache"
        )
    return translate_module(ptx.replace(b"\0", b"\n").decode(errors="replace"), _read_resources(image))


def _get_ptx_filename(cubin: bytes) -> str:
    unpadded_cubin = cubin[: _compute_elf_size(cubin)] if cubin.startswith(_ELF_MAGIC) else cubin
    return f"{toolchain.compute_digest(unpadded_cubin)}.ptx"


def _compute_resources(ptx: str, gpu: Gpu, kernel_names: Sequence[str] = ()) -> dict[str, Resources]:
    """Assemble the kernels `kernel_names` of `ptx`, by default all. This validates them, as a real driver would."""
    from cuda.bindings.nvjitlink import nvJitLinkError
    from cuda.core import Linker, LinkerOptions, ObjectCode

    suffix_match = re.search(r"\.target\s+sm_\d+([af])", ptx)
    architecture = gpu.architecture + (suffix_match[1] if suffix_match else "")
    # `kernels_used` matches substrings, so a unique prefix marks the selected kernels.
    marked_ptx = _ENTRY.sub(lambda entry: f".entry {_MARKER * (entry[1] in kernel_names)}{entry[1]}", ptx)
    options = LinkerOptions(arch=architecture, kernels_used=_MARKER if kernel_names else None)
    try:
        cubin = Linker(ObjectCode.from_ptx(marked_ptx.encode()), options=options).link("cubin")
        return {name.removeprefix(_MARKER): value for name, value in _read_resources(bytes(cubin.code)).items()}
    except nvJitLinkError as error:
        # Unlike a driver, the linker gives a shared array the same offset in every kernel, which may pad some of them.
        names = kernel_names or _ENTRY.findall(ptx)
        if len(names) < 2 or "too much shared data" not in str(error):
            raise RuntimeError(str(error).replace(_MARKER, "")) from None
    middle = len(names) // 2
    return _compute_resources(ptx, gpu, names[:middle]) | _compute_resources(ptx, gpu, names[middle:])


def _read_capability(cubin: bytes) -> tuple[int, int]:
    abi_version, _, _, flags, *_ = _ELF_HEADER.unpack_from(cubin)
    return divmod(flags >> (8 if abi_version >= 8 else 0) & 0xFF, 10)


def _read_resources(cubin: bytes) -> dict[str, Resources]:
    sections = _read_sections(cubin)
    values: dict[int, dict[str, int]] = {_REGISTER_COUNT_ATTRIBUTE: {}, _STACK_SIZE_ATTRIBUTE: {}}
    for attribute, payload in _iterate_records(sections.get(".nv.info", b"")):
        if attribute in values:
            symbol_index, value = struct.unpack("<Ii", payload)
            (name_offset,) = struct.unpack_from("<I", sections[".symtab"], symbol_index * _SYMBOL_BYTES)
            values[attribute][_read_string(sections[".strtab"], name_offset)] = value
    stack_sizes = values[_STACK_SIZE_ATTRIBUTE]  # -1 means unbounded
    return {
        name: Resources(registers=register_count, stack_bytes=max(stack_sizes.get(name, 0), 0))
        for name, register_count in values[_REGISTER_COUNT_ATTRIBUTE].items()
    }


def _read_sections(cubin: bytes) -> dict[str, bytes]:
    _, _, table_offset, _, _, _, header_size, section_count, names_index = _ELF_HEADER.unpack_from(cubin)
    headers = [_SECTION_HEADER.unpack_from(cubin, table_offset + index * header_size) for index in range(section_count)]
    names_offset = headers[names_index][1]
    return {_read_string(cubin, names_offset + name): cubin[start : start + size] for name, start, size in headers}


def _iterate_records(section: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < len(section):
        record_format, attribute, length = struct.unpack_from("<BBH", section, offset)
        end = offset + 4 + length * (record_format == _SIZED_RECORD_FORMAT)
        yield attribute, section[offset + 4 : end]
        offset = end


def _read_string(table: bytes, offset: int) -> str:
    return table[offset : table.index(0, offset)].decode()
