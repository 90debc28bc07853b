"""What a child process finds if it imports `cuda.tile_preview` before `cuda.tile`."""

import sys

import tilewire
from tilewire._stand_in import preview

tilewire.stand_in_for_cutile()
sys.modules[__name__] = preview
