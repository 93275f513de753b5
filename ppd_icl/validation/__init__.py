"""Cross-validation: which rows are held out, their scores, and plainer models."""
