"""From files to batches: readers, the lexicon, the token store and masking. No torch here."""
