"""`engine.accelerate`: our encoder's layers inside a `transformers` model."""
