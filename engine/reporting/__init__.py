"""What a run leaves for people to read: its report and its model card."""
