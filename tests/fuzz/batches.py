"""Many cases to one library, since compiling is most of the work.

Each case goes through `optimize` by itself; only the build is put off. A batch's generated sources
are then compiled unchanged, but as one file, for one instruction set, and without NVRTC.
"""

from collections import defaultdict
from pathlib import Path
from unittest import mock

import graphopt
from graphopt import optimization
from graphopt.cpu.targets import targets
from graphopt.ir.hashing import digest
from graphopt.ir.model import Device
from graphopt.library import sources
from graphopt.library.build import Build
from graphopt.library.cache import cache_folder, cached
from graphopt.library.toolchain import Compiler
from graphopt.version import generator_digest

# Inlining is most of the time that an unoptimised build takes.
QUICK = ("-O0", "-Dalways_inline=")


def runnable_targets():
    has = set(Path("/proc/cpuinfo").read_text().replace("_", "").split())
    return [target for target in targets() if has.issuperset(target.features)]


def runnable_instruction_sets():
    """Those with code for every kernel. tests/instructions has their extensions."""
    return [target.name for target in runnable_targets() if not target.base]


class Batch:
    def __init__(self, folder):
        self.folder, self.kernels = folder, {}
        self.cpu, self.device, self.domain = {}, {}, None

    def optimize(self, case):
        """The optimised model, whose kernels join the batch."""

        def build_later(kernels, domain, *_, **__):
            self.domain = domain
            for kernel in kernels:
                if kernel.name not in self.kernels:
                    self.cpu[kernel.name] = sources.cpu_source(kernel, targets())
                    self.kernels[kernel.name] = kernel
                    if kernel.device is Device.CPU:
                        continue
                    self.device[kernel.name], launcher = sources.cuda_sources(kernel)
                    (self.folder / f"{kernel.name}.launch.cc").write_text(launcher)
            return Build(resources=defaultdict(dict))

        with mock.patch.multiple(
            optimization, build_library=build_later, library_id=lambda _: "fuzz"
        ):
            return graphopt.optimize(case.model, verify=False, **case.options).model

    def library(self, isa, flags=QUICK):
        compiler, folder = Compiler.find(), self.folder
        (target,) = (target for target in targets() if target.name == isa)
        kernels = list(self.kernels.values())
        module = [kernel for kernel in kernels if kernel.name in self.device]
        images = {"ptx": 90} if module else {}
        texts = [sources.library_source(self.domain, kernels, [target], [module], images)]
        if module:
            symbol = sources.image_symbol(module, "ptx")
            (folder / symbol).write_text(".target sm_90\0")
            texts.append(sources.images_source([symbol]))
        (folder / "batch.cc").write_text("".join([*self.cpu.values(), *texts]))
        flags = [*flags, *target.compiler_flags]
        compiler.compile(folder / "batch.cc", folder / "batch.o", flags)
        compiler.link([folder / "batch.o", *_runtime(compiler)], folder / "batch.so")
        return folder / "batch.so"


def _runtime(compiler):
    folder = cache_folder() / "fuzz" / digest(compiler.identity, generator_digest())[:12]
    return [
        cached(folder / f"{source.name}.o", lambda path, s=source: compiler.compile(s, path))
        for source in sorted(sources.SUPPORT_FOLDERS[-1].glob("*.cc"))
    ]
