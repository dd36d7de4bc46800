"""Compiles kernels for an H100, which needs no GPU. Triton's interpreter does not run its compiler.

    python -m tests_extend.compile_kernels [--ptx FOLDER | --amd] [feature ...]

Each file in support/launches/ has a function `launch`, which calls one feature's kernels on CPU
tensors. Here each of those calls compiles its kernel, and prints a line, instead of running it.
With --amd they are compiled for an MI300, and one that could not be launched there is an error.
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

import torch
import triton
from mega_adapt.kernels.launch import Launcher
from triton.backends.compiler import GPUTarget

from tests_extend.support import launches

H100, MI300 = GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64)
ONLY_ON_HOPPER = {"attention", "fp8", "head", "linear"}
FEATURES = [module.name for module in pkgutil.iter_modules(launches.__path__)]


def compiled_for(target, launcher, tensors, scalars):
    """Triton itself picks the variant, and is told of a device that it then never touches."""
    driver = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0)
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


def describe_for_amd(compiled):
    threads, shared = compiled.metadata.num_warps * MI300.warp_size, compiled.metadata.shared
    line = f"{compiled.name} THREADS:{threads} SHARED:{shared}"
    if threads > 1024 or shared > 2**16:
        raise SystemExit(f"{line} exceeds an MI300's 1024 threads or 64 KiB.")
    return line


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", default=FEATURES)
    parser.add_argument("--ptx", type=Path, help="a folder for each kernel's last PTX")
    parser.add_argument("--amd", action="store_true")
    options = parser.parse_args()
    if options.amd:
        torch.version.hip = "7.0"
        options.features = [each for each in options.features if each not in ONLY_ON_HOPPER]

    def compile_launch(launcher, grid, tensors, scalars):
        compiled = compiled_for(MI300 if options.amd else H100, launcher, tensors, scalars)
        print((describe_for_amd if options.amd else describe)(compiled), flush=True)
        if options.ptx:
            options.ptx.mkdir(parents=True, exist_ok=True)
            (options.ptx / f"{compiled.name}.ptx").write_text(compiled.asm["ptx"])

    with mock.patch.object(Launcher, "__call__", compile_launch):
        for feature in options.features:
            importlib.import_module(f"{launches.__name__}.{feature}").launch()


if __name__ == "__main__":
    main()
