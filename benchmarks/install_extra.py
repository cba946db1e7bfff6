"""Installs the CUDA compiler for this machine and the disassemblers. asv runs this after installing the wheel."""

import subprocess
import sys

from softwarp.system.driver import get_required_extra

if __name__ == "__main__":
    packages = f"{sys.argv[1]}[{get_required_extra() or 'cu13'}]", "nvidia-cuda-cuobjdump", "nvidia-cuda-nvdisasm"
    subprocess.run([sys.executable, "-m", "pip", "install", *packages], check=True)
