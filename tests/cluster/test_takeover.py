"""Which settings let a command take a named fleet over, and which may differ between the roles."""

from dataclasses import replace

import pytest

from disagg.cluster.takeover import settings_digest
from disagg.common.errors import ConfigError
from disagg.common.settings import ServeConfig
from tests.support.dry_run import dry_run

NAMED = ServeConfig("m", ray_address="a:1", fleet_name="f", cluster_secret_file="s")


def test_only_sizes_listeners_and_api_keys_may_change(monkeypatch):
    def digest(secret="secret", **changes):
        return settings_digest(replace(NAMED, **changes), secret)

    first = digest()
    assert digest(ray_address="b:1", decode=3, prefill=0, http_port=1, api_key=("k",)) == first
    others = digest("other"), digest(model="n"), digest(decode_settings={"max_seqs": 1})
    monkeypatch.setenv("NCCL_DEBUG", "TRACE")
    assert first not in (*others, digest())


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (dict(fleet_name="f"), "--fleet-name needs --ray-address and --cluster-secret-file"),
        (dict(decode_settings={"page-size": 16}), "--decode-settings takes .*, not 'page_size'"),
        (dict(prefill_settings='{"max_seqs": 0}'), "--prefill-settings: --max-seqs must be at"),
    ],
)
def test_a_wrong_setting_is_named(settings, named):
    with pytest.raises(ConfigError, match=named):
        ServeConfig("m", **settings)


def test_the_dry_run_plans_each_role_with_its_own_settings(checkpoint, capsys):
    config = ServeConfig(str(checkpoint("llama")), max_seqs=5, decode_settings={"max_seqs": 7})
    assert dry_run(config)
    prefill, decode = capsys.readouterr().out.split("decode: workers")
    assert " 5 requests" in prefill and " 7 requests" in decode
