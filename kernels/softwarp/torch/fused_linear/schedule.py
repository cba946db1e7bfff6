"""Selects how to divide the logits into chunks, from shapes alone. `torch.compile` traces it with symbolic sizes."""

from enum import StrEnum
from typing import NamedTuple

WORKING_BYTES = 512_000_000  # the default limit, excluding the accumulator of the matrix's gradient
LARGE_CHUNK = 512  # rows or classes: smaller products are so memory-bound that recomputing the logits is faster
TILE = 128  # matrix kernels are fastest on multiples of this
ALIGNMENT = 8  # and on rows that start at multiples of this many elements
MAX_STATE_FIELDS = 9  # of a row's partial state
_NUMBERS_PER_ROW = 16  # losses, labels, upstream gradients and the kernels' scratch
_NUMBERS_PER_ENTRY = 12  # its index, result and upstream gradient, and the temporaries that locate it in a class chunk
_TEMPERATURE_TEMPORARIES = 5  # for each logit, while a temperature's gradient is computed


class Method(StrEnum):
    """Specifies how the logits are chunked, and in which pass their gradient is computed."""

    ONE_CHUNK = "one_chunk"  # the logits are saved, and backward overwrites them with their gradient
    ROWS = "rows"  # the forward pass sums the gradients in float32, and backward scales them
    ROWS_RECOMPUTED = "rows_recomputed"  # backward recomputes the logits
    CLASSES = "classes"  # likewise, but each part of the weight's gradient is complete after one product


class Schedule(NamedTuple):
    method: Method
    chunk_size: int  # the maximum number of rows or classes in a chunk


class TensorSize(NamedTuple):
    """Holds the sizes that determine how much memory a layer's input, matrix or bias needs."""

    element_count: int = 0
    itemsize: int = 0
    cast_itemsize: int = 0  # of its copy under autocast, or 0 if it needs no copy
    needs_grad: bool = False

    @property
    def cast_bytes(self) -> int:
        return self.element_count * self.cast_itemsize


class Problem(NamedTuple):
    """Holds the properties of a call that determine its schedule."""

    row_count: int
    class_count: int  # of one rank, summed over all positions
    itemsize: int  # of the factors of the matrix products
    input: TensorSize
    matrix: TensorSize
    bias: TensorSize = TensorSize()
    teacher_itemsize: int = 0  # of its logits
    teacher_cast_bytes: int = 0
    copied_bytes: int = 0  # of inputs that were gathered beforehand, and of those copies' gradients
    has_float32_logits: bool = False  # from 16-bit factors; their 16-bit gradient then needs its own buffer
    position_count: int = 1  # the losses per row
    entry_count: int = 0  # the gathered classes per row
    rank_count: int = 1  # over which the classes are sharded
    learns_temperature: bool = False
    may_ignore_rows: bool = False  # independent of this batch's labels, so that a limit holds for every batch
    can_fuse_backward: bool = True  # whether the forward pass can compute the gradients
    can_split_classes: bool = True  # whether the loss can be merged from partial states of a row

    @property
    def compute_itemsize(self) -> int:
        return max(self.itemsize, self.teacher_itemsize, 4)

    @property
    def needs_grad(self) -> bool:
        return self.input.needs_grad or self.matrix.needs_grad or self.bias.needs_grad

    @property
    def logit_bytes(self) -> int:
        """Return the temporary memory for one row and one class."""
        temporaries = _TEMPERATURE_TEMPORARIES * self.compute_itemsize if self.learns_temperature else 0
        student_bytes = self.itemsize
        if self.has_float32_logits:
            student_bytes = 4 + (self.itemsize if self.needs_grad else 0)
        return student_bytes + self.teacher_itemsize + temporaries

    @property
    def row_bytes(self) -> int:
        return compute_pitch(self.class_count) * self.logit_bytes


def compute_pitch(class_count: int) -> int:
    return (class_count + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def count_chunks(total: int, size: int) -> int:
    return max((total + size - 1) // size, 1)


def split_range(total: int, size: int) -> list[slice]:
    """Split `range(total)` into the fewest slices of at most `size`. They are nearly equal, with the largest first."""
    count = count_chunks(total, size)
    tile = _select_tile(size)
    step = min(count_chunks(total, count * tile) * tile, size)
    return [slice(start, min(start + step, total)) for start in range(0, count * step, step)]


def count_peak_bytes(problem: Problem, schedule: Schedule) -> int:
    """Return the peak memory of `schedule`, excluding the inputs, the results and the returned gradients."""
    method, size = schedule
    compute_itemsize = problem.compute_itemsize
    total = problem.copied_bytes + problem.teacher_cast_bytes
    total += problem.row_count * problem.position_count * _NUMBERS_PER_ROW * compute_itemsize
    total += problem.input.cast_bytes + problem.bias.cast_bytes + _count_masked_input_bytes(problem, schedule)
    total += problem.row_count * problem.entry_count * _NUMBERS_PER_ENTRY * compute_itemsize
    total += problem.row_count * _count_states(problem, schedule) * MAX_STATE_FIELDS * compute_itemsize
    if method is Method.CLASSES:
        total += problem.row_count * compute_pitch(size) * problem.logit_bytes
        total += problem.matrix.cast_bytes // max(problem.class_count, 1) * size
        return total + _count_accumulator_bytes(problem, problem.input, method)
    total += problem.matrix.cast_bytes
    if method is Method.ONE_CHUNK:
        return total + problem.row_count * problem.row_bytes
    total += size * problem.row_bytes + _count_accumulator_bytes(problem, problem.matrix, method)
    if problem.bias.needs_grad:  # the accumulator, and one chunk's term
        total += 2 * problem.bias.element_count * compute_itemsize
    return total + (_count_accumulator_bytes(problem, problem.input, method) if method is Method.ROWS else 0)


def select_schedule(problem: Problem, limit: int | None = None, max_chunk_rows: int | None = None) -> Schedule:
    """Return the result of `find_fastest_schedule`, or raise ValueError with the smallest feasible limit."""
    schedule = find_fastest_schedule(problem, limit, max_chunk_rows)
    if schedule is None:
        raise ValueError(
            f"memory_limit is {limit} bytes, but {problem.row_count} rows of {problem.class_count} classes "
            f"need at least {_count_min_bytes(problem, max_chunk_rows)}"
        )
    return schedule


def find_fastest_schedule(problem: Problem, limit: int | None, max_chunk_rows: int | None) -> Schedule | None:
    """Return the fastest schedule within `limit` bytes, or None. `max_chunk_rows` also rules out class chunks."""
    one_chunk = Schedule(Method.ONE_CHUNK, 0)
    allows_one_chunk = max_chunk_rows is None or problem.row_count <= max_chunk_rows
    one_chunk_limit = _resolve_limit(problem, Method.ROWS, limit)
    if allows_one_chunk and count_peak_bytes(problem, one_chunk) <= one_chunk_limit:
        return one_chunk
    best = None
    for method in _list_chunked_methods(problem, max_chunk_rows):
        size = _find_max_chunk_size(problem, method, _resolve_limit(problem, method, limit))
        size = size if max_chunk_rows is None else min(size, max_chunk_rows)
        # Class chunks also recompute the logits, but write the matrix's gradient only once.
        prefers_class_chunks = method is Method.ROWS_RECOMPUTED and problem.matrix.needs_grad
        if size >= LARGE_CHUNK and not prefers_class_chunks:
            return Schedule(method, size)
        if size > (0 if best is None else 2 * best.chunk_size):
            best = Schedule(method, size)
    return best


def select_dynamic_schedule(problem: Problem, limit: int | None) -> Schedule:
    """Return the schedule for an exported program with a dynamic row count, ignoring memory that grows with it."""
    static_problem = problem._replace(row_count=0, input=TensorSize(), teacher_cast_bytes=0, copied_bytes=0)
    limit = _resolve_limit(static_problem, Method.ROWS_RECOMPUTED, limit)
    size = _find_max_chunk_size(static_problem, Method.ROWS_RECOMPUTED, limit)
    if size < 1:
        min_bytes = count_peak_bytes(static_problem, Schedule(Method.ROWS_RECOMPUTED, 1))
        raise ValueError(f"memory_limit is {limit} bytes, but a dynamic row count needs at least {min_bytes}")
    return Schedule(Method.ROWS_RECOMPUTED, size)


def _count_min_bytes(problem: Problem, max_chunk_rows: int | None = None) -> int:
    schedules = [Schedule(Method.ONE_CHUNK, 0)] if max_chunk_rows is None or problem.row_count <= max_chunk_rows else []
    for method in _list_chunked_methods(problem, max_chunk_rows):
        sizes = _list_class_chunk_sizes(problem.class_count) if method is Method.CLASSES else [1]
        schedules += [Schedule(method, size) for size in sizes]
    return min(count_peak_bytes(problem, schedule) for schedule in schedules)


def _list_chunked_methods(problem: Problem, max_chunk_rows: int | None) -> list[Method]:
    methods = [Method.ROWS] if problem.can_fuse_backward and problem.needs_grad else []
    methods.append(Method.ROWS_RECOMPUTED)
    if problem.can_split_classes and max_chunk_rows is None:
        methods.append(Method.CLASSES)
    return methods


def _resolve_limit(problem: Problem, method: Method, limit: int | None) -> int:
    """Return `limit`, or if that is None the default for `method`. One chunk uses the default of `Method.ROWS`."""
    if limit is not None:
        return limit
    accumulator_bytes = 0 if method is Method.CLASSES else _count_accumulator_bytes(problem, problem.matrix, method)
    limit = accumulator_bytes + problem.matrix.cast_bytes + problem.teacher_cast_bytes + WORKING_BYTES
    if method is Method.CLASSES:
        return limit
    return max(limit, count_peak_bytes(problem, Schedule(method, LARGE_CHUNK)))


def _find_max_chunk_size(problem: Problem, method: Method, limit: int) -> int:
    """Return the largest chunk size within `limit` bytes, or a number below 1 if none fits."""
    if method is not Method.CLASSES:
        row_bytes = problem.row_bytes + _count_masked_input_bytes(problem, Schedule(method, 1))
        size = (limit - count_peak_bytes(problem, Schedule(method, 0))) // max(row_bytes, 1)
        return size // TILE * TILE if size >= TILE else size
    for size in _list_class_chunk_sizes(problem.class_count):
        if count_peak_bytes(problem, Schedule(method, size)) <= limit:
            return size
    return 0


def _list_class_chunk_sizes(class_count: int) -> list[int]:
    """Return chunk sizes in descending order. The smallest may not minimize memory, as each chunk saves a state."""
    sizes = []
    count = 2
    while count * ALIGNMENT < 2 * class_count:
        size = count_chunks(class_count, count)
        tile = max(_select_tile(size), ALIGNMENT)
        sizes.append(count_chunks(size, tile) * tile)
        count += 1 + count // 8
    return sizes


def _select_tile(size: int) -> int:
    return TILE if size >= TILE else ALIGNMENT if size >= ALIGNMENT else 1


def _count_states(problem: Problem, schedule: Schedule) -> int:
    """Return the number of partial states per row: those that are saved, a copy of them, and those that are sent."""
    is_split = schedule.method is Method.CLASSES
    chunk_count = count_chunks(problem.class_count, schedule.chunk_size) if is_split else 1
    if problem.rank_count > 1:
        return chunk_count * (2 * problem.rank_count + 1)
    return 2 * chunk_count if is_split else 0


def _count_masked_input_bytes(problem: Problem, schedule: Schedule) -> int:
    """Return the size of the copy of the input, with zeros in ignored rows, that the weight's gradient needs."""
    if not problem.may_ignore_rows or not problem.matrix.needs_grad:
        return 0
    input_bytes = problem.input.element_count * problem.itemsize
    if schedule.method is Method.CLASSES:
        return 0 if problem.input.cast_itemsize else input_bytes  # the cast input is a copy already
    if problem.input.needs_grad:  # the copy uses the memory of the input's gradient
        return 0
    if schedule.method is Method.ONE_CHUNK:
        return input_bytes
    return input_bytes // max(problem.row_count, 1) * schedule.chunk_size


def _count_accumulator_bytes(problem: Problem, tensor: TensorSize, method: Method) -> int:
    """Return the size of a gradient's separate accumulator, or 0 if backward accumulates in the returned tensor."""
    is_separate = method is Method.ROWS or tensor.itemsize < 4
    return tensor.element_count * max(problem.itemsize, 4) if tensor.needs_grad and is_separate else 0
