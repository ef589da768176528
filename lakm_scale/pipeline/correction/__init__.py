"""`correct_labels`: repair class labels."""
