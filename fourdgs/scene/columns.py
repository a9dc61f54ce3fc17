"""Where each of the nine tensors sits in a Gaussian's row of 64 floats.

A row is 16 floats of geometry, then 16 for each of red, green and blue: the base colour and its 15
harmonics. One row is four cache lines, and kernels load it as whole vectors.
"""

WIDTH = 64
GROUP = 16

POSITION = slice(0, 3)
QUATERNION = slice(3, 7)
LOG_SCALE = slice(7, 10)
OPACITY_RAW = slice(10, 11)
VELOCITY = slice(11, 14)
TIME_CENTER = slice(14, 15)
TIME_SCALE_RAW = slice(15, 16)
APPEARANCE = slice(GROUP, WIDTH)
COLOR = slice(GROUP, WIDTH, GROUP)
