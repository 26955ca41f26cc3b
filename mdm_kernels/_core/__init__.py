"""What every layer shares: checks, devices, the options of a draw, random keys, and sources of rows."""
