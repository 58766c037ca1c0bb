"""What `--model` names: a learner with its budget and what it offers. `spec` has their contract."""
