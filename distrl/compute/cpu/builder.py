"""`python -m distrl.compute.cpu.builder OUTPUT LIBRARY COMMAND...`: runs the compiler."""

import os
import subprocess
import sys

from distrl.core.processes import exit_with_parent

if __name__ == "__main__":
    exit_with_parent()
    output, library, *command = sys.argv[1:]
    # Everything temporary goes beside the output, where the parent removes it.
    os.environ["TMPDIR"] = os.path.dirname(output)
    if status := subprocess.call([*command, "-o", output], stdin=subprocess.DEVNULL):
        sys.exit(status)
    os.replace(output, library)
