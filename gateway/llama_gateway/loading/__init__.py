"""From the declaration of a model to the plan for running it."""
