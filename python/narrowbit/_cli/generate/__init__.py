"""`narrowbit generate`. Only `command` is imported before it runs."""
