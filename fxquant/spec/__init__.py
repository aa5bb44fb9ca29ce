"""What is asked for, and what is allowed: configs, number formats and targets."""
