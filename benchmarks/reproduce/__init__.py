"""The findings of Zheng et al. (arXiv 2409.02908) on two CPU cores. docs/internals/reproduction.md has the results."""
