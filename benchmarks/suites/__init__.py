"""One module for each benchmark. Its `plan` names the cases and says how to make each."""
