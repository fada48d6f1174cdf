"""The decoder, its attention and head, and Hugging Face folders. Knows nothing of ranks."""
