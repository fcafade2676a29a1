"""One file a command: its options, the function it calls, and what it says at the end."""
