"""`python -m distrl.compute.cpu.builder PROGRAM.json PACKAGE.pt2 THREADS NICENESS`."""

import gc
import os
import sys
from pathlib import Path

from distrl.core.processes import exit_with_parent


def build(source: Path, package: Path, threads: int) -> None:
    # Everything temporary goes beside the source, where the parent removes it.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TMPDIR"] = str(source.parent)
    import torch
    import torch._inductor

    from distrl.compute.cpu import perceptron_kernel, product
    from distrl.compute.cpu.rewrites import REWRITES
    from distrl.compute.program import Program

    program = Program.from_json(source.read_text())
    has_vectors = product.has_wide_vectors()
    rewrites, shims = REWRITES, product.shims(threads)
    if has_vectors and any(name in perceptron_kernel.FUSIONS for *_, (name, *_) in program.fusions):
        rewrites, shims = rewrites | perceptron_kernel.FUSIONS, shims | perceptron_kernel.shims(threads)
    program = program.fused(rewrites)

    class Step(torch.nn.Module):
        def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
            return program.run(tensors, rewrites)

    options = {
        "compile_threads": 1,
        "cpp.threads": threads,
        "aot_inductor.precompile_headers": False,  # they would be used once
        "cpp.enable_floating_point_contract_flag": "fast",
        # Every compiler has AVX2 and AVX-512, and the trial builds that would find that out take seconds.
        "cpp.vec_isa_ok": has_vectors or None,
        "fallback_random": True,  # draw from torch's generator, as the other forms do
        "aot_inductor.custom_ops_to_c_shims": shims,
    }
    exported = torch.export.export(Step(), program.example_inputs(), strict=False)
    unfinished = source.with_suffix(".pt2")
    torch._inductor.aoti_compile_and_package(exported, package_path=str(unfinished), inductor_configs=options)
    unfinished.replace(package)


if __name__ == "__main__":
    exit_with_parent()
    if sys.platform != "win32":
        os.nice(int(sys.argv[4]))
    # Nearly all that Inductor allocates stays in use, so searching it for garbage only costs seconds.
    gc.disable()
    build(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
    gc.freeze()
