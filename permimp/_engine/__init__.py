"""One measurement: choose an algorithm, plan the tasks, run them and verify the outcome."""
