"""The pack's `__main__`. Native libraries cannot be loaded from a zip, so it unpacks itself."""

import os
import subprocess
import sys
import tempfile
import zipfile


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="tvm-ext-gpu-benchmark-") as root:
        with zipfile.ZipFile(os.path.dirname(__file__)) as archive:
            archive.extractall(root)
        command = [sys.executable, "-m", "benchmarks.gpu.remote.run", *sys.argv[1:]]
        path = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, "PYTHONPATH": path}
        return subprocess.run(command, cwd=root, env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
