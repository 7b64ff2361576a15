import re


def renamed(error: Exception, operation: str, hint: str = "", **names: str) -> Exception:
    """The core's complaint, in the words of the signature that the caller used."""
    complaint = str(error).partition(": ")[2]
    complaint = re.sub(
        r"`(\w+)\b(?=[.`])", lambda name: f"`{names.get(name[1], name[1])}", complaint
    )
    return type(error)(f"{operation}: {complaint}{hint}")
