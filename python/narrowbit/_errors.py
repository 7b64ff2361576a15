"""The cause of any error, as a command or a report states it."""


def describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}"
    is_ours = isinstance(error, ValueError | OSError | ImportError)
    return str(error) if is_ours else f"{type(error).__name__}: {error}"
