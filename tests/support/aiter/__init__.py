"""AITER as on an AMD GPU, without one. Its Triton operations are its own, in the interpreter; those
in assembly or HIP are the stand-ins of stand_ins.py."""

import importlib
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
import torch._dynamo
import triton

from disagg_kernels import aiter_install
from tests.support.aiter import stand_ins
from tests.support.targets import pretending


def find_source(config):
    """The package's folder."""
    if checkout := config.getoption("--aiter"):
        folder = Path(checkout).resolve() / "aiter"
        assert (folder / "ops/triton").is_dir(), f"--aiter {checkout} is no checkout of AITER"
        return folder
    return aiter_install.location() or pytest.skip(
        f"AITER is not installed, and --aiter names no checkout of {aiter_install.COMMIT[:8]}"
    )


@contextmanager
def aiter_on(architecture, source):
    """Gives the names of the operations of AITER's that were called. AITER learns the architecture
    as it is imported, so a process can have only one."""
    gpu = SimpleNamespace(multi_processor_count=304, gcnArchName=architecture)
    with (
        pretending(architecture),
        mock.patch.object(torch.cuda, "get_device_properties", lambda device=None: gpu),
        mock.patch.object(torch.cuda, "current_device", lambda: 0),
    ):
        calls = _load(architecture, source)
        calls.clear()
        yield calls


@cache
def _load(architecture, source):
    sys.path.insert(0, str(source.parent))
    with mock.patch.dict("os.environ", AITER_TRITON_ONLY="1"):
        aiter = importlib.import_module("aiter")
    # The real one runs rocminfo.
    _module("aiter.jit.utils.chip_info", get_gfx=lambda: architecture)
    calls, made = set(), stand_ins.StandIns(architecture, source)

    def noted(name, function):
        def call(*args, **kwargs):
            calls.add(name)
            return function(*args, **kwargs)

        return call

    def checked(file, name):
        return noted(name, made.behind_real_signature(file, name))

    vars(aiter).update(
        ActivationType=made.ActivationType,
        QuantType=made.QuantType,
        flash_attn_varlen_func=checked("ops/mha.py", "flash_attn_varlen_func"),
        top_k_per_row_prefill=checked("ops/topk.py", "top_k_per_row_prefill"),
    )
    _module("aiter.mla", mla_decode_fwd=checked("mla.py", "mla_decode_fwd"))
    _module("aiter.fused_moe", fused_moe=checked("fused_moe.py", "fused_moe"))
    for path, name in (
        ("attention.unified_attention_sparse_mla", "unified_attention_sparse_mla"),
        ("attention.fp8_mqa_logits", "fp8_mqa_logits"),
        ("fusions.fused_kv_cache", "fused_qk_rope_cat_and_cache_mla"),
        ("kimi_delta_attn", "chunk_kimi_delta_attn"),
    ):
        module = importlib.import_module(f"aiter.ops.triton.{path}")
        setattr(module, name, noted(name, getattr(module, name)))
        if name == "fp8_mqa_logits" and triton.knobs.runtime.interpret:
            module._gluon_fp8_mqa_logits_kernel = None  # gfx950's; it then uses gfx942's
    return calls


def _module(name, **members):
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(members)
