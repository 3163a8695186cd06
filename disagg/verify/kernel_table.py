"""`disagg verify --kernels`: a table of each kernel's error against its reference."""

import time

import torch

from disagg.common import hub
from disagg.common.errors import ConfigError
from disagg.common.overlay import with_overrides
from disagg.common.settings import ServeConfig
from disagg.distributed.tensor_parallel import Ranks
from disagg.engine.startup.builder import choose_device, choose_dtype, model_settings
from disagg.models.footprint import outline_model
from disagg_kernels.backends import BackendError, Kernels
from disagg_kernels.checks import Finding, check_kernels
from disagg_kernels.checks.survey import survey
from disagg_kernels.targets import target_of

_ROW = "{:10}{:20}{:11}{:>9}{:>8}  {}"


def print_kernel_table(config: ServeConfig) -> bool:
    """Checks the kernels at one rank's shapes, or typical ones. Returns whether all passed."""
    device, began = choose_device(config.device), time.monotonic()
    try:
        kernels = _bind_kernels(config, device)
    except BackendError as error:
        raise ConfigError(str(error)) from None
    print(_machine(device), *kernels.describe(), "", sep="\n")
    print(_ROW.format("", "operation", "backend", "error", "limit", "case"))
    bindings, findings = kernels.take_bindings(), []
    for finding in check_kernels(bindings, device, config.page_size):
        print(_row(finding), flush=True)
        findings.append(finding)
    for name in dict.fromkeys(b.op.name for b in bindings if b.choice.backend == "reference"):
        print(_ROW.format("-", name, "reference", "", "", "").rstrip())
    wrong = sum(not finding.passed for finding in findings)
    if findings:
        print(f"\n{len(findings) - wrong} ok, {wrong} wrong, in {time.monotonic() - began:.0f} s")
    else:
        print("\nEvery operation runs its reference here, so there is nothing to compare.")
    return not wrong


def _bind_kernels(config: ServeConfig, device: torch.device) -> Kernels:
    kernels = Kernels(device, config.kernels, config.kernel)
    document = (
        hub.read_config(config.model, config.revision, config.download_dir) if config.model else {}
    )
    document = with_overrides(document, config.hf_overrides)
    dtype = choose_dtype(config.dtype, device.type == "cpu", document)
    if config.model:
        ranks = Ranks(0, config.tensor_parallel)
        outline_model(document, dtype, kernels, ranks=ranks, **model_settings(config))
    else:
        for op, traits in survey(device, dtype):
            (kernels.bind if "triton" in op.backends else kernels.offer)(op, **traits)
    return kernels


def _machine(device: torch.device) -> str:
    target = target_of(device)
    name = (
        f"{torch.cuda.get_device_name(device)}, {target.name}" if device.type == "cuda" else "cpu"
    )
    fp8 = target.fp8_obstacle or f"fp8 is {str(target.e4m3).removeprefix('torch.float8_')}"
    return f"{name}; torch {torch.__version__}; {fp8}"


def _row(finding: Finding) -> str:
    verdict = "ok" if finding.passed else "CRASHED" if finding.crash else "MISMATCH"
    numbers = f"{finding.error:.1e}", f"{finding.limit:.0e}"
    row = _ROW.format(verdict, finding.operation, finding.backend, *numbers, finding.case)
    return f"{row}\n{'':10}{finding.crash}" if finding.crash else row
