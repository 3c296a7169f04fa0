"""Who answers: the models, their processes, and the retry loop."""
