"""Where the polarity phase's targets come from: a signed lexicon, or a column of ratings."""
