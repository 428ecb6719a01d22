"""Networks, training, the model file, metrics and previews."""
