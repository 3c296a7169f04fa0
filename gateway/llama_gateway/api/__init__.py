"""What bodies mean. Each API has one module for its checks, events, usage and errors."""
