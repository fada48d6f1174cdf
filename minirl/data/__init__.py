"""Text to tokens to micro-batches. Knows nothing of ranks."""
