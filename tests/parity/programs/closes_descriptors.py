"""Closes what it inherited, as daemonising code does, and then keeps a file open."""

import os

from rank import save

os.closerange(3, 256)
save()
