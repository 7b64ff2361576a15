"""8-bit attention in the place of PyTorch's: as a function, and in transformers' models.

`import narrowbit` imports this package, so it imports nothing itself.
"""
