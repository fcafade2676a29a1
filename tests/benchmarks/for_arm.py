"""Compile every CPU kernel of training for 64-bit Arm. Prints each one's name and its number of NEON instructions.

Numba only targets the machine that it runs on, so its optimised LLVM code is handed to LLVM's Arm back end.
"""

import gc
import re

import torch
from llvmlite import binding

from nvs.kernels.cpu.runtime.jit import Kernel
from nvs.kernels.selftest.field_step import run_fused_step_kernels
from nvs.kernels.selftest.fields import run_field_kernels
from nvs.kernels.selftest.meshing import run_meshing_kernels
from nvs.kernels.selftest.splats import run_splat_kernels

if __name__ == "__main__":
    run_splat_kernels(torch.device("cpu"), geometry=True)
    run_field_kernels(torch.device("cpu"))
    run_fused_step_kernels(torch.device("cpu"))
    run_meshing_kernels(torch.device("cpu"))
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple("arm64-apple-macos").create_target_machine(cpu="apple-m1")
    for kernel in [each for each in gc.get_objects() if type(each) is Kernel]:
        for code in kernel.compiled.inspect_llvm().values():
            module = binding.parse_assembly(code)
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            function = kernel.compiled.py_func
            print(
                f"{function.__module__}.{function.__name__}",
                len(re.findall(r"(?m)^.*\.4s\b", machine.emit_assembly(module))),
            )
