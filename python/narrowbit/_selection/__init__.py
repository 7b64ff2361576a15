"""Which layers of a model can be quantized, and how people name them."""
