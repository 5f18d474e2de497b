"""Error rates, confidence intervals and rejection curves of a trained model on labeled data."""
