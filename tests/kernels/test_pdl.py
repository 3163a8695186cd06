"""A kernel that may start early must wait. Without a GPU, only its source can show that it does."""

import ast
import re
from pathlib import Path

import disagg_kernels

PACKAGE = Path(disagg_kernels.__file__).parent
WEIGHTS = {"weight_ptr", "bias_ptr"}


def test_every_cuda_kernel_waits():
    sources = [file.read_text() for file in PACKAGE.rglob("*.cuh")]
    kernels = [source.partition("__global__")[2] for source in sources if "__global__" in source]
    assert len(kernels) > 10
    for kernel in kernels:
        before, *after = re.split(r"^  (?:pdl_trigger\(\), )?pdl_wait\(\);$", kernel, flags=re.M)
        assert after and "return;" not in before, kernel[:200]


def test_every_triton_kernel_that_starts_early_reads_only_weights_before_it_waits():
    kernels = [
        node
        for file in PACKAGE.rglob("*.py")
        for node in ast.parse(file.read_text()).body
        if "with_pdl" in map(ast.unparse, getattr(node, "decorator_list", ()))
    ]
    assert len(kernels) > 15
    for kernel in kernels:
        lines = list(map(ast.unparse, kernel.body[bool(ast.get_docstring(kernel)) :]))
        before = "\n".join(lines[: lines.index("pdl_wait()")])
        assert not re.search(r"store|return|load_tile", before), kernel.name
        assert set(re.findall(r"load\((\w+)", before)) <= WEIGHTS, kernel.name
