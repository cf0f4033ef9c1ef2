"""The padding-free encoder, its heads, the Bi-LSTMs, and Hugging Face folders."""
