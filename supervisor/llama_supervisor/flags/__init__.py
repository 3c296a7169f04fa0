"""Turn the user's variables and arguments into checked llama-server flags."""
