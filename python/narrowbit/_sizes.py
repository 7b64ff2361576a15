"""Sizes in the decimal units that the commands print and take."""


def byte_unit(count: float) -> tuple[str, float]:
    return next((u for u in (("GB", 1e9), ("MB", 1e6)) if count >= u[1]), ("kB", 1e3))


def format_bytes(count: float, decimals: int = 1) -> str:
    unit, size = byte_unit(count)
    return f"{count / size:.{decimals}f} {unit}"
