"""Compiles kernels for an H100, which needs no GPU. Triton's interpreter does not run its compiler.

    python -m tests_extend.compile_kernels [--ptx FOLDER] [feature ...]

Each file in tests_extend/launches/ has a function `launch`, which calls one feature's kernels on
CPU tensors. Here each of those calls compiles its kernel, and prints a line, instead of running it.
"""

import argparse
import hashlib
import importlib
import pkgutil
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import triton
from mega_adapt.kernels.launch import Launcher
from triton.backends.compiler import GPUTarget

from tests_extend import launches

H100 = GPUTarget("cuda", 90, 32)
FEATURES = [module.name for module in pkgutil.iter_modules(launches.__path__)]


def compiled_for_h100(launcher, tensors, scalars):
    """Triton itself picks the variant, and is told of a device that it then never touches."""
    driver = mock.Mock(get_current_target=lambda: H100, get_current_device=lambda: 0)
    active = property(lambda _: driver)  # on Triton 3.4, it must outrank the instance's own
    with mock.patch.object(type(triton.runtime.driver), "active", active, create=True):
        return launcher.kernel.warmup(*tensors, *scalars, grid=(1,), **launcher.options)


def describe(compiled):
    instructions = "".join(re.findall(r"^\t[@a-z].*;", compiled.asm["ptx"], re.M))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = re.search(r"REG:\d+ STACK:\d+", subprocess.check_output(command, text=True))[0]
    digest = hashlib.sha256(instructions.encode()).hexdigest()[:12]
    return f"{compiled.name} {digest} {usage} SHARED:{compiled.metadata.shared}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", default=FEATURES)
    parser.add_argument("--ptx", type=Path, help="a folder for each kernel's last PTX")
    options = parser.parse_args()

    def compile_launch(launcher, grid, tensors, scalars):
        compiled = compiled_for_h100(launcher, tensors, scalars)
        print(describe(compiled), flush=True)
        if options.ptx:
            options.ptx.mkdir(parents=True, exist_ok=True)
            (options.ptx / f"{compiled.name}.ptx").write_text(compiled.asm["ptx"])

    with mock.patch.object(Launcher, "__call__", compile_launch):
        for feature in options.features:
            importlib.import_module(f"{launches.__name__}.{feature}").launch()


if __name__ == "__main__":
    main()
