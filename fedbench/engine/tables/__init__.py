"""Tables: their holding, and the design of repeated splits."""
