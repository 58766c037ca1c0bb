"""The functions behind the commands; `fedbench` re-exports the public ones."""
