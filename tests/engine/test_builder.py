"""The settings that reach an engine as it starts."""

from disagg.common.settings import EngineConfig
from disagg.engine.startup import builder, profiling
from tests.support.engines import SMALL


def test_the_cache_is_measured_within_its_share_of_gpu_memory_utilization(checkpoint, monkeypatch):
    shares, folder = [], checkpoint("llama")

    def measure_budget(*arguments):
        shares.append(arguments[-1])
        return profiling.measure_budget(*arguments)

    monkeypatch.setattr(builder, "measure_budget", measure_budget)
    config = EngineConfig(str(folder), **SMALL, gpu_memory_utilization=0.5)
    builder.start_engine(config, folder, gpu_share=0.25)
    assert shares == [0.125]
