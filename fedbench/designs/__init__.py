"""Ways to split patients for training, tuning and testing, each with its interval. `base` has their contract."""
