"""Each module here is one command: its options, the function that it calls, and what it prints at the end."""
