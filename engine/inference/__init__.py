"""Running a trained model on texts."""
