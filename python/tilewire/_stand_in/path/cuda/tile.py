"""What `import cuda.tile` finds in a child process of a program that Tilewire stands in for."""

import sys

import tilewire

del sys.modules[__name__]
tilewire.stand_in_for_cutile()
