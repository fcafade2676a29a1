"""The command line, with some of a method's small settings changed.

python -m tests.benchmarks.ablation METHOD SETTINGS_AS_JSON ARGUMENTS...
"""

import json
import os
import sys
from dataclasses import replace

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

from nvs.models.registry import METHODS
from nvs_cli.main import main

if __name__ == "__main__":
    method, settings = METHODS[sys.argv.pop(1)], json.loads(sys.argv.pop(1))
    small = method.small
    method.small = lambda self: replace(small(self), **settings)
    main()
