"""These are the torch-facing operations. Each checks its arguments, calls a back end, and defines its gradient."""
