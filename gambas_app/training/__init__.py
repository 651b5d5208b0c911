"""Generator training: recipes, datasets, data loading, the training loop and checkpoints."""
