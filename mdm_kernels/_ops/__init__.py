"""The public draws and steps. Each checks its arguments, and then calls one registered op."""
