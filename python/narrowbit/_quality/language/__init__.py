"""The gate for causal language models."""
