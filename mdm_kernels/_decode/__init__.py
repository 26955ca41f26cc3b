"""The inside of `generate`: the state of a run, its blocks, the model caller and the loops."""
