"""The cause of any error, as a command or a report states it."""


def describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror and error.filename:
        files = " to ".join(str(file) for file in (error.filename, error.filename2) if file)
        return f"{files}: {error.strerror}"
    is_ours = isinstance(error, ValueError | OSError | ImportError)
    return str(error) if is_ours else f"{type(error).__name__}: {error}"
