"""Each phase is a model, its batches and its loss."""
