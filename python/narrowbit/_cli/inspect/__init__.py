"""`narrowbit inspect`. Only `command` is imported before it runs."""
