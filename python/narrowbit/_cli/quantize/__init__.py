"""`narrowbit quantize`. Only `command` is imported before it runs."""
