"""Client-side tools for SageMaker Runtime."""
