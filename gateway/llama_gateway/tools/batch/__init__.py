"""`llama-gateway batch`: run a file of requests, or a folder of scans, resumably."""
