"""Reading and executing a user's Python files, and reporting their errors."""
