"""The `narrowbit` command. Its modules import PyTorch only once a command runs."""

from narrowbit._cli.app import main

__all__ = ["main"]
