"""These functions round and clamp integers."""


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_two(value: int) -> int:
    """Return the smallest power of two that is at least `value`."""
    return 1 << max(value - 1, 0).bit_length()


def previous_power_of_two(value: int) -> int:
    """Return the largest power of two that is at most `value`, which must be positive."""
    return 1 << value.bit_length() - 1


def clamp(value: int, min_value: int, max_value: int) -> int:
    return min(max(value, min_value), max_value)
