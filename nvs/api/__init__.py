"""The public functions: each opens the project, calls the parts and stores the result."""
