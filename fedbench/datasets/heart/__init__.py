"""The four hospitals of the UCI heart disease data."""
