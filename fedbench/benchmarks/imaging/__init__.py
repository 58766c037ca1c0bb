"""The protocol of Moradi et al. (2025): five folds at two centres, and their ensemble scored at a third."""
