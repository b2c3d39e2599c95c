"""What all algorithms share. Each folder imports only later ones: bases, loop, data, store, output, update, collect."""

import sys

from rl_lightning.compat import MovedModules

sys.meta_path.append(MovedModules())
