"""The functions and types that kernels use. Each runs at compile time and drives the builder."""

# The modules import one another, and the cycle resolves when it starts here.
from tilewire._language import values as values
