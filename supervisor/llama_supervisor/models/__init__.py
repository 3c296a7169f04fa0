"""Turn a model reference, such as a path, Hub id or S3 address, into checked files on disk."""
