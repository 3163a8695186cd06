"""Worker counters across restarts."""

from disagg.gateway.api.worker_counters import WorkerCounters


def page(count):
    return f"# TYPE a_total counter\na_total {count}\n# TYPE level gauge\nlevel {count}\n"


def test_counters_go_on_over_restarts_and_gauges_do_not():
    totals = WorkerCounters()

    def after(process, text):
        totals.update(process, text)
        return {s.name: s.value for family in totals.collect({}) for s in family.samples}

    assert after("first", page(5)) == {"a_total": 5, "level": 5}
    assert after("first", None) == {"a_total": 5}
    assert after("first", page(6)) == {"a_total": 6, "level": 6}  # it was only slow
    assert after("second", page(7)) == {"a_total": 13, "level": 7}  # no scrape saw it down
    assert after(None, None) == {"a_total": 13}
    assert after("third", page(1)) == {"a_total": 14, "level": 1}
