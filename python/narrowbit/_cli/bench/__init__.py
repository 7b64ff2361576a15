"""`narrowbit bench`. Only `command` is imported before it runs."""
