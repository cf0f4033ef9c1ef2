"""Pre-training text: documents to sentences, the token store, and masking."""
