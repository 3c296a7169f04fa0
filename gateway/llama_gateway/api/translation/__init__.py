"""What Responses and Messages share in becoming chat calls, which gives them all that chat has."""
